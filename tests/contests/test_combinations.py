"""Contests train with frame stacks, with a learned reward, from cloning and with packing."""

from functools import partial

import pytest
from gymnasium.spaces import Discrete
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, League, MixedTeams, evaluate_agents, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from tests.games import Game, Timetable, one_shot, team
from tests.helpers import ONE, act, capture_logs
from tests.helpers.buffers import stored
from tests.helpers.training import n_updates

SMALL = {"policy_kwargs": {"net_arch": [16]}, "learning_rate": 0.02, "batch_size": 64}
ROLLOUT = SMALL | {"n_steps": 4, "n_epochs": 2}
REPLAY = SMALL | {"buffer_size": 2000, "learning_starts": 64, "gradient_steps": 1}
POOL = {"snapshot_interval": 128, "self_play": 0.7, "seed": 0}
SPACES = team("a", "b", action=Discrete(2))
TINY_GAIL = {
    "net_arch": [8],
    "batch_size": 16,
    "learning_rate": 0.03,
    "cloning_steps": 0,
    "cloning_weight": 0,
    "seed": 0,
}

each_contest = pytest.mark.parametrize(
    "build",
    [
        lambda env, **own: League(MAPPO, env, **POOL, **ROLLOUT, **own),
        lambda env, **own: League(IDQN, env, **POOL, **REPLAY, **own),
        lambda env, **own: MixedTeams({"a": (MAPPO, ROLLOUT), "b": (MADDPG, REPLAY)}, env, seed=0),
    ],
    ids=["on-policy league", "off-policy league", "mixed"],
)


class Cues(Game):
    """Each agent sees a cue of its own. A step later it sees nothing, and earns 1 for naming that cue."""

    def __init__(self):
        super().__init__(SPACES, 2, self.show, self.score, terminal=True)

    def reset(self, seed=None, options=None):
        self.cues = {}
        return super().reset(seed)

    def show(self, game, agent):
        return ONE * (self.cues.setdefault(agent, self.rng.choice([-1, 1])) if self.t == 0 else 0)

    def score(self, game, agent):
        return float(self.t == 2 and self.actions[agent] == (self.cues[agent] > 0))


@each_contest
def test_a_frame_stack_shows_each_side_its_own_past(build):
    contest = build(VecFrameStack(make_vec_env(Cues, 8), 2), share_sides=True).learn(640)
    returns = evaluate_agents(contest, VecFrameStack(make_vec_env(Cues, 8), 2), 16, seed=0).returns
    assert [returns[agent].mean() for agent in "ab"] == [1, 1]


def expert(observations):
    return {agent: int(agent == "a") for agent in observations}


def contrary(game, agent):
    """The env's own reward favours the opposite of the expert's moves."""
    return 100.0 * (game.history[-1][1].get(agent) == (agent == "b"))


@each_contest
def test_each_side_learns_its_experts_move_from_gail(build):
    game = partial(one_shot, SPACES, contrary)
    env = GAILRewardWrapper(make_vec_env(game, 8), record_demonstrations(expert, game, 2), **TINY_GAIL)
    contest = build(env)
    logs = capture_logs(contest)
    assert act(contest.learn(480), dict.fromkeys("ab", ONE)) == {"a": 1, "b": 0}
    assert any(key.startswith("gail/") for key in logs)
    if contest.replay_buffer:  # It holds the env's own rewards, so the batches have been relabeled.
        assert set(stored(contest.model_for("b")[0]).rewards.flatten().tolist()) == {0, 100}


def league_of_turns_under_gail(groups, **settings):
    game = partial(Timetable, ["a", "b"], SPACES, pay=contrary, has_turns=True)
    demos = record_demonstrations(expert, game, 2)
    env = GAILRewardWrapper(make_vec_env(game, 8), demos, discriminator_groups=groups, **TINY_GAIL)
    return League(IDQN, env, **POOL, **REPLAY, **settings)


@pytest.mark.filterwarnings("error:Replayed steps")
@pytest.mark.parametrize(("groups", "n_models"), [("independent", 2), ("shared", 1)])
def test_sides_only_share_a_replay_buffer_if_they_share_their_discriminators(groups, n_models):
    league = league_of_turns_under_gail(groups).learn(16)
    assert len(league.replay_buffer) == n_models


def test_sides_that_must_share_one_learn_from_the_rewards_of_the_time():
    with pytest.warns(UserWarning, match="keep the learned reward of their time.*discriminator_groups='shared'"):
        league = league_of_turns_under_gail("independent", share_sides=True).learn(640)
    assert act(league, {"a": 0 * ONE, "b": ONE}) == {"a": 1, "b": 0}


@each_contest
def test_training_goes_on_from_cloned_actors(build):
    """Only one pair of moves in 2,500 earns anything, which so short a run seldom finds by itself."""

    def code(observations):
        return {agent: 7 if agent == "a" else 3 for agent in observations}

    spaces = team("a", "b", action=Discrete(50))
    game = partial(one_shot, spaces, lambda game, agent: float(game.actions == code(spaces)))
    contest = build(make_vec_env(game, 8))
    demos = record_demonstrations(code, game, 2)
    behavior_cloning(contest, demos, gradient_steps=20, batch_size=4, learning_rate=0.05, hold_updates=100)
    assert act(contest, dict.fromkeys("ab", ONE)) == code(spaces)
    contest.learn(160)
    assert all(n_updates(contest.model_for(agent)[0]) for agent in "ab")
    assert act(contest, dict.fromkeys("ab", ONE)) == code(spaces)


def test_sides_with_few_agents_alive_learn_packed():
    agents = [f"{kind}_{number}" for kind in ("car", "bus") for number in range(32)]
    stays = dict.fromkeys(agents, (9, 9)) | {"car_3": (0, 9), "bus_5": (0, 9)}

    def pay(game, agent):
        return float(game.actions[agent] == agent.startswith("car"))

    game = partial(one_shot, team(*agents, action=Discrete(2)), pay, stays=stays)
    shared = {"policy_groups": "shared"}
    sides = {"car_*": (IPPO, ROLLOUT | shared), "bus_*": (IDQN, REPLAY | shared)}
    teams = MixedTeams(sides, make_vec_env(game, 8), seed=0).learn(192)
    assert stored(teams.model_for("bus_5")[0]).rewards.shape[0] < 32
    assert act(teams, {"car_3": ONE, "bus_5": ONE}) == {"car_3": 1, "bus_5": 0}
