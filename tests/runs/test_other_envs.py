"""A checkpoint's steps serve the env and the actors that took them, and no others."""

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback

from sb3_marl import GASIL, IPPO, MADDPG, load, make_vec_env
from sb3_marl.envs.identity import EnvIdentity, Likeness
from sb3_marl.tasks import BatchedTask, Role
from sb3_marl.wrappers import TeamReward
from tests.games import UNIT, Game
from tests.helpers import same_weights
from tests.helpers.buffers import stored
from tests.helpers.training import n_updates
from tests.runs.small import build, kept_episodes, saved, spread

pytestmark = pytest.mark.filterwarnings("ignore:Nothing has been learned", "ignore:Training has started new episodes")


class Wages(BatchedTask):
    """Its setting is an array with a row for each copy, like the state of its episodes."""

    def __init__(self, n_envs, wage):
        super().__init__(n_envs, {"worker": Role(2, UNIT, UNIT)}, max_cycles=5)
        self.wages = np.full((n_envs, 1), wage["each"])

    def restart(self, copies):
        return

    def observe(self):
        return {"worker": np.zeros((self.num_envs, 2, 1))}

    def advance(self, actions):
        return {"worker": self.wages}


def by_attribute(wage, **others):
    game = Game(length=3, pay=lambda game, agent: game.rules["wage"])
    vars(game).update(rules={"wage": wage}, **others)
    return game


PAYING = {
    "an attribute": by_attribute,
    "a closure": lambda wage: Game(pay=lambda game, agent: wage),
    "code": lambda wage: Game(pay=(lambda game, agent: 1.0) if wage == 1 else (lambda game, agent: 2.0)),
    "a batched task": lambda wage: make_vec_env(Wages, env_kwargs={"wage": {"each": wage}}),
}


def rewards_in(model):
    if isinstance(model, IPPO):
        return model.rollout_buffer.arrays["rewards"][: model.rollout_buffer.pos, 0, 0].tolist()
    return stored(model).rewards[0].tolist()


@pytest.mark.parametrize("algorithm", [MADDPG, IPPO])
@pytest.mark.parametrize("form", PAYING)
def test_the_steps_go_on_only_in_an_env_that_pays_alike(algorithm, form):
    make_env = PAYING[form]
    file = saved(build(algorithm, make_env(1.0)).learn(3))
    assert rewards_in(load(file, make_env(2.0)).learn(2)) == [2, 2]
    # Only training drops them.
    file = saved(load(file, make_env(2.0)))
    assert rewards_in(load(file, make_env(1.0)).learn(2)) == [1] * 5


@pytest.mark.parametrize("name", ["bonus", "wages"])
def test_a_batched_tasks_attribute_that_is_set_between_runs_is_a_setting(name):
    class WithBonus(Wages):
        def __init__(self, n_envs):
            super().__init__(n_envs, {"each": 1.0})
            self.bonus = 0.0

        def advance(self, actions):
            return {"worker": self.wages + self.bonus}

    def raised(env):
        setattr(env.unwrapped, name, getattr(env.unwrapped, name) + 1)
        return env

    model = build(MADDPG, make_vec_env(WithBonus)).learn(2)
    raised(model.env)
    assert rewards_in(load(saved(model), raised(make_vec_env(WithBonus))).learn(1)) == [2]
    model.replay_buffer.reset()
    file = saved(model.learn(2))
    assert rewards_in(load(file, raised(make_vec_env(WithBonus))).learn(1)) == [2, 2, 2]


def test_a_setting_that_changes_after_loading_counts_and_steps_that_were_asked_for_stay(tmp_path):
    game = by_attribute(1.0)
    model = build(MADDPG, game).learn(3)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded, whole, refilled = (load(saved(model, include=parts), game) for parts in (None, model.extras, None))
    refilled.load_replay_buffer(tmp_path / "buffer")
    game.rules["wage"] = 2.0
    assert rewards_in(loaded.learn(1)) == [2]
    assert rewards_in(whole.learn(1)) == rewards_in(refilled.learn(1)) == [1, 1, 1, 2]


def test_gasil_does_not_imitate_the_best_episodes_of_another_env():
    model = load(saved(build(GASIL, by_attribute(9.0)).learn(6)), by_attribute(1.0)).learn(3)
    assert 0 < kept_episodes(model)["scores"].max() <= 3


def likeness(first, second):
    identity = EnvIdentity()
    identity.load_state_dict(build(IPPO, first).learn(6).collector.state_dict()["env_identity"])
    venv = build(IPPO, second).env
    return identity.start_run(venv, venv.reset)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mpe/simple_spread-v4", {"local_ratio": 0.1}),
        ("batched/simple_spread", {"local_ratio": 0.1}),
        ("Pendulum-v1", {"g": 5}),
    ],
)
def test_episodes_seeds_copies_and_monitors_make_no_other_env_but_arguments_do(name, change, tmp_path):
    used = build(IPPO, make_vec_env(name, 3, seed=1, monitor_dir=tmp_path)).learn(9).env
    assert likeness(make_vec_env(name, 2), used) is Likeness.SAME
    assert likeness(make_vec_env(name, 2), make_vec_env(name, 3, env_kwargs=change)) is Likeness.OTHER


def test_wrappers_and_their_arguments_make_another_env():
    assert likeness(TeamReward(spread()), TeamReward(spread())) is Likeness.SAME
    assert likeness(spread(), TeamReward(spread())) is Likeness.OTHER
    assert likeness(TeamReward(spread(), pool="sum"), TeamReward(spread(), pool="mean")) is Likeness.OTHER


def test_an_env_that_was_played_on_before_training_is_like_a_new_one():
    used = make_vec_env("Pendulum-v1")
    used.reset()
    model = load(saved(build(MADDPG, used).learn(20)), make_vec_env("Pendulum-v1")).learn(15)
    assert model.replay_buffer.size() == 35
    first_observation = make_vec_env("Pendulum-v1", seed=20).reset()[0]
    assert stored(model).observations.vectors[0][0, :, 20].tolist() == first_observation.tolist()


def test_what_a_batched_task_changes_in_a_later_call_is_no_setting():
    class Levels(Wages):
        n_steps = level = 0

        def advance(self, actions):
            self.n_steps += 1
            self.level = self.n_steps // 3
            return super().advance(actions)

    env = make_vec_env(Levels, env_kwargs={"wage": {"each": 1.0}})
    env.unwrapped.level = 0
    file = saved(build(MADDPG, env).learn(2).learn(2))
    assert rewards_in(load(file, env).learn(1)) == [1] * 5


def test_a_clock_that_is_back_at_its_start_is_no_setting():
    first, second = Game(length=3), Game(length=3)
    first.t, second.t = 0, 2
    assert likeness(first, second) is Likeness.SAME


def test_steps_of_an_env_that_cannot_be_read_serve_until_the_new_ones_suffice():
    class Simulator:
        __slots__ = ["wage"]

    def sealed(wage):
        simulator = Simulator()
        simulator.wage = wage
        return Game(pay=lambda game, agent: simulator.wage)

    model = build(MADDPG, sealed(1.0)).learn(20)
    for n_new in (5, 10):
        before = n_updates(model)
        model = load(saved(model), sealed(2.0)).learn(5)
        assert rewards_in(model) == [1] * 20 + [2] * n_new
        assert n_updates(model) > before
    assert rewards_in(load(saved(model), sealed(2.0)).learn(5)) == [2] * 15


def test_short_runs_add_up_in_envs_that_each_draw_a_value_of_their_own():
    model = build(MADDPG, by_attribute(1.0, name=0))
    for name in range(1, 8):
        model = load(saved(model.learn(4)), by_attribute(1.0, name=name))
    assert n_updates(model) > 0


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_an_evaluations_best_model_holds_no_steps(tmp_path):
    callback = EvalCallback(spread(), eval_freq=3, n_eval_episodes=1, best_model_save_path=tmp_path, verbose=0)
    model = build(MADDPG, spread()).learn(6, callback)
    assert load(tmp_path / "best_model", spread()).replay_buffer.size() == 0
    model.save(str(tmp_path / "best_model"))
    assert load(tmp_path / "best_model", spread()).replay_buffer.size() == 6


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("method", ["set_parameters", "load_agent"])
def test_new_actors_do_not_learn_from_the_former_ones_rollout(tmp_path, method, reloaded):
    other = build(IPPO, Game(), seed=1)
    other.save_agent(tmp_path / "actor", "a")
    model = build(IPPO, Game()).learn(3)
    if method == "set_parameters":
        model.set_parameters(other.get_parameters())
    else:
        model.load_agent(tmp_path / "actor", "a")
    model = load(saved(model), Game()) if reloaded else model
    assert model.learn(2).rollout_buffer.pos == 2


def test_weights_that_are_put_back_cost_no_steps_and_a_script_that_keeps_replacing_them_still_learns():
    model = build(IPPO, Game()).learn(3)
    own = model.get_parameters()
    others = [build(IPPO, Game(), seed=seed).get_parameters() for seed in (1, 2)]
    model.set_parameters(others[0])
    model.set_parameters(own)
    assert model.learn(2).rollout_buffer.pos == 5
    for parameters in others * 2:
        model.set_parameters(parameters)
        model.learn(2)
    assert n_updates(model) > 0


def test_another_runs_buffer_of_as_many_steps_reaches_the_statistics(tmp_path):
    build(MADDPG, by_attribute(100.0)).learn(4).save_replay_buffer(tmp_path / "buffer")
    model, twin = (build(MADDPG, by_attribute(1.0)).learn(4) for _ in range(2))
    model.load_replay_buffer(tmp_path / "buffer")
    assert not same_weights(model, twin)
    assert (model.policy.reward_moments.deviations() > 10 * twin.policy.reward_moments.deviations()).all()
