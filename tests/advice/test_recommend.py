"""``recommend`` on games whose episodes and rewards are known."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from sb3_marl import MADDPG, MAPPO, League, load, make_vec_env, recommend
from sb3_marl.advice import choices
from sb3_marl.advice.plans import changes_to_try, first_plan, other_families
from sb3_marl.advice.profiles import profile_of
from sb3_marl.advice.recommendation import advice_for
from sb3_marl.advice.situations import Situation
from sb3_marl.cli import main
from sb3_marl.experiments.folders import RunFolder
from tests.games import LINE, UNIT, Game, noise, team
from tests.helpers.experiments import shorten_random_play

PAIR = team("bot_0", "bot_1")
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
ENTITIES = spaces.Dict({"foes": spaces.Box(-1, 1, (3, 2)), "foes_mask": spaces.MultiBinary(3)})
NINE = [f"bot_{n}" for n in range(9)]


@pytest.fixture(autouse=True)
def brief_play(monkeypatch):
    """These games repeat themselves, so a dozen episodes show all that there is."""
    shorten_random_play(monkeypatch, enough_steps=60, most_steps=500)


def game(spaces_by_agent=PAIR, **script):
    return partial(Game, spaces_by_agent, **{"observe": noise, **script})


def choices_at(seconds_per_step, env, batched=False, total_timesteps=None):
    """The choices for an env of this speed, whatever the clock says."""
    profile = dataclasses.replace(profile_of(make_vec_env(env)), seconds_per_step=seconds_per_step)
    return choices.choices_for(Situation(profile, batched, None, total_timesteps), first_plan(profile))


def settings_at(*args, **kwargs):
    return {key: value for choice in choices_at(*args, **kwargs) for key, value in choice.settings.items()}


def test_a_profile_holds_what_the_game_does():
    env = Game(PAIR, length=10, pay=lambda game, agent: {3: 0.5, 5: 0.5, 7: -40.0}.get(game.t, 0.0))
    profile = profile_of(make_vec_env(env))
    assert (profile.episode_length, profile.episodes_end_early, profile.is_zero_sum) == (10, False, False)
    assert (profile.share_of_rewarded_steps, profile.typical_reward, profile.largest_reward) == (0.3, 0.5, 40)
    assert profile.episodes[-1].returns.tolist() == [-39, -39]


@pytest.mark.parametrize(
    ("env", "algo", "reason"),
    [
        (game(), "maddpg", "100% of random steps"),
        (game(pay=lambda game, agent: float(game.t > 3)), "maddpg", "40% of random steps"),
        (game(team("a", "b", action=LINE)), "mappo", "no bounds"),
        (game(length=10, pay=lambda game, agent: float(game.t == 10)), "mappo", "10.0% of random steps"),
        (game(pay=lambda game, agent: 0.0), "mappo", "0.0% of random steps"),
        (game(pay=lambda game, agent: -100.0 if game.t == 5 else 0.01), "mappo", "Rewards of 100"),
        (game(team(*NINE)), "mappo", "With 9 agents"),
        (game(team(*NINE, observed=ENTITIES)), "mappo", "A pooled critic"),
        (game(team("a", observed=IMAGE) | team("b", observed=ENTITIES)), "mappo", "entities are flattened"),
        (game(team("a", observed=IMAGE) | PAIR, observe=lambda g, a: g.observation_space(a).sample()), "mappo", "CNN"),
        (game(pay=lambda game, agent: 1.0 if agent == "bot_0" else -1.0), "league", "add up to 0"),
        (game(pay=lambda game, agent: float(len(game.history) % 3 == 0) == (agent == "bot_0")), "maddpg", "continuous"),
        ("batched/tictactoe", "league", "add up to 0"),
        ("batched/simple_tag", "mappo", "The actions are discrete"),
        ("Pendulum-v1", "maddpg", "100% of random steps"),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing has been learned", "ignore:This policy reads all of")
def test_the_algorithm_follows_the_env_and_its_model_trains(env, algo, reason):
    advice = recommend(env)
    assert advice.algo == algo
    assert reason in " ".join(str(advice).split())
    model = advice.build(seed=0, n_envs=2).learn(8)
    assert type(model) is {"maddpg": MADDPG, "mappo": MAPPO, "league": League}[algo]
    assert model.num_timesteps == 8


@pytest.mark.parametrize(("length", "gamma"), [(1, 0.95), (25, 0.98), (48, 0.99), (400, 0.99), (10**9, 0.99)])
def test_the_discount_looks_two_episodes_ahead(length, gamma):
    assert recommend(game(length=length)).build().gamma == gamma


@pytest.mark.parametrize(("deadline", "gamma"), [(250, 0.998), (230, 0.998), (100, 0.99)])
def test_a_late_penalty_lengthens_the_horizon(deadline, gamma):
    env = game(length=250, pay=lambda game, agent: -100.0 if game.t == deadline else game.rng.uniform(0, 0.1))
    assert first_plan(profile_of(make_vec_env(env, 3))).gamma == gamma


def test_a_penalty_for_falling_is_no_late_reward():
    class MostlyFalls(Game):
        def reset(self, seed=None, options=None):
            self.terminal = bool(self.history)
            self.length = 10 if self.terminal else 250
            return super().reset(seed, options)

    env = MostlyFalls(pay=lambda game, agent: -100.0 if game.terminal and game.t == 10 else 0.1)
    assert first_plan(profile_of(make_vec_env(env))).gamma == 0.99


@pytest.mark.parametrize(("period", "share"), [(10, 0.1), (3, 0.3)])
def test_a_step_that_spares_the_usual_cost_is_a_reward(period, share):
    env = game(length=10, pay=lambda game, agent: -float(game.t % period != 0))
    assert profile_of(make_vec_env(env)).share_of_rewarded_steps == pytest.approx(share)


def test_episodes_that_a_random_team_ends_early_do_not_shorten_the_horizon():
    class Falls(Game):
        def reset(self, seed=None, options=None):
            self.length = 45 - self.length
            return super().reset(seed, options)

    assert recommend(partial(Falls, length=20, terminal=True)).settings["gamma"] == 0.99
    assert recommend(partial(Falls, length=20, terminal=False)).settings["gamma"] == 0.98


def test_a_shared_actor_is_told_its_agent_since_agents_that_look_alike_may_have_different_jobs():
    model = recommend(game()).build()
    assert (model.policy.sharing.actors, model.policy_kwargs["agent_index"]) == ([(0, 1)], True)


def test_a_role_with_unlike_spaces_shares_only_where_it_can():
    agents = PAIR | {"bot_2": (LINE, spaces.Discrete(2))}
    assert recommend(game(agents)).build().policy.sharing.actors == [(0, 1), (2,)]


@pytest.mark.parametrize(("fall", "decay"), [(-100.0, 0.9), (0.0, 1.0)])
def test_the_values_scale_forgets_where_rare_rewards_dwarf_the_rest(fall, decay):
    env = game(team("a", "b", action=LINE), pay=lambda game, agent: fall if game.t == 5 else 0.01)
    assert recommend(env).build().value_stats_decay == decay


@pytest.mark.parametrize(
    ("pay", "scope"), [(lambda game, agent: 1.0, "all"), (lambda game, agent: float(agent == "bot_0"), "self")]
)
def test_ppos_critics_see_the_team_only_if_it_has_one_reward(pay, scope):
    assert recommend(game(team("bot_0", "bot_1", action=LINE), pay=pay)).settings["critic_scope"] == scope


@pytest.mark.parametrize(("period", "coefficient"), [(10, 0.005), (2, 0)])
@pytest.mark.parametrize("cost", [0.0, -0.01])
def test_only_rare_rewards_get_the_novelty_bonus(period, coefficient, cost):
    env = game(team("a", action=LINE), length=10, pay=lambda game, agent: float(game.t % period == 0) or cost)
    assert recommend(env).build().novelty_coef == coefficient


@pytest.mark.parametrize(
    "env",
    [
        game(),
        game(team("north", "south", action=spaces.Discrete(2))),
        game(team(*NINE, observed=ENTITIES)),
        game(team("bot_0", "bot_1", observed=ENTITIES)),
        game(team("a", observed=IMAGE) | PAIR, observe=lambda g, a: g.observation_space(a).sample()),
    ],
)
def test_every_plan_that_a_race_can_reach_builds(env):
    venv = make_vec_env(env)
    profile = profile_of(venv)
    favourite = first_plan(profile)
    plans = [favourite._replace(algo=algo) for algo in [favourite.algo, *other_families(profile, favourite)]]
    for change in changes_to_try(profile, favourite):
        plans += [plan._replace(**change) for plan in plans]
    for plan in plans:
        model = advice_for(Situation(profile, False, 1, None, is_timed=True), plan, venv).build(device="cpu")
        is_shared = any(len(group) > 1 for group in model.policy.sharing.actors)
        built = (model.algorithm_name.lower(), model.gamma, is_shared, model.policy.has_lstms)
        assert built == (plan.algo, plan.gamma, plan.sharing != "independent", plan.has_memory)
        assert not model.mixed_teams


@pytest.mark.parametrize(
    ("seconds", "n_cores", "batched", "expected"),
    [
        (2e-3, 4, False, (12, 3, None)),
        (2e-3, 2, False, (8, 0, None)),
        (1e-4, 4, False, (8, 0, None)),
        (2e-3, 4, True, (32, 0, None)),
        (1e-6, 4, True, (128, 0, 3)),
    ],
)
def test_copies_workers_and_updates_follow_the_speed(seconds, n_cores, batched, expected, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(n_cores), raising=False)
    settings = settings_at(seconds, game(), batched)
    assert (settings["n_envs"], settings["n_workers"], settings.get("gradient_steps")) == expected


@pytest.mark.parametrize(("total_timesteps", "n_envs", "n_epochs"), [(50_000, 32, 6), (500_000, 128, 2)])
def test_a_short_run_makes_the_most_of_its_steps_however_cheap_they_are(total_timesteps, n_envs, n_epochs):
    settings = settings_at(1e-6, game(team("a", action=LINE)), batched=True, total_timesteps=total_timesteps)
    assert (settings["n_envs"], settings["n_epochs"]) == (n_envs, n_epochs)


@pytest.mark.parametrize(
    ("total_timesteps", "compiler", "compiles"),
    [(None, "g++", False), (199_000, "g++", False), (200_000, "g++", True), (200_000, None, False)],
)
def test_only_a_long_run_compiles(total_timesteps, compiler, compiles, monkeypatch):
    monkeypatch.setattr(choices.shutil, "which", lambda name: compiler)
    assert settings_at(1e-3, game(), total_timesteps=total_timesteps)["compile"] is compiles


def test_build_takes_changes_as_the_constructor_would():
    advice = recommend("batched/simple_spread", {"N": 2}, total_timesteps=1000)
    model = advice.build(3, gamma=0.5, learning_rate=lambda _: 0.25, policy_kwargs={"net_arch": [8]})
    assert (model.seed, model.gamma, model.lr_schedule(1), len(model.agents)) == (3, 0.5, 0.25, 2)
    assert model.policy_kwargs["net_arch"] == [8]
    assert model.policy_kwargs["agent_index"] is True
    with pytest.raises(TypeError, match="gamma"):
        advice.build(gama=0.5)


def test_batch_norm_takes_the_place_of_the_recommended_layer_norm():
    policy = recommend(game()).build(policy_kwargs={"batch_norm": True}).policy
    assert (policy.batch_norm, policy.layer_norm) == (True, False)


def test_an_env_that_is_built_stays_one_copy():
    env = Game(team("a", "b", action=UNIT))
    advice = recommend(env)
    assert "pass a function that builds it" in " ".join(str(advice).split())
    assert advice.build().learn(3).n_envs == 1
    with pytest.raises(ValueError, match="already built"):
        advice.build(n_envs=4)
    with pytest.raises(ValueError, match="already built"):
        recommend(env, {"length": 3})


def test_algo_auto_records_its_choices_and_resumes(tmp_path, capsys):
    flags = ["train", "--algo", "auto", "--env", "tests.games:Game", "--env-kwargs", "length:50", "-f", str(tmp_path)]
    assert main([*flags, "-n", "16", "-params", "batch_size:7", "policy_kwargs:dict(batch_norm=True)"]) == 0
    assert "gamma: 0.99" in capsys.readouterr().out
    (folder,) = RunFolder.within(tmp_path)
    assert (folder.arguments()["algo"], folder.settings()["gamma"]) == ("maddpg", 0.99)

    assert main([*flags, "-n", "32", "--resume", str(folder.path)]) == 0
    model = load(folder.model)
    assert (model.num_timesteps, model.gamma, model.batch_size) == (32, 0.99, 7)

    for more, message in ((["--resume"], "Name the folder"), (["--preset", "coach"], "chooses the settings itself")):
        assert main([*flags, *more]) == 1
        assert message in capsys.readouterr().err
