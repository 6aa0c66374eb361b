"""Whoever has played on a model's env, training goes on with new episodes. If nobody has, it goes on with its own."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_marl import IDQN, evaluate_agents, load
from tests.helpers.buffers import stored
from tests.runs.small import build, saved, spread


class Counter(ParallelEnv):
    """It shows its step. Its ``agents`` are always the same list, so only ``t`` tells of a step or a reset."""

    metadata = {"name": "counter"}
    possible_agents = agents = ["a", "b"]

    def __init__(self):
        self.level = 0.0

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.each(np.float32([0])), self.each({})

    def step(self, actions):
        self.t += 1
        return self.each(np.float32([self.t])), self.each(0.0), self.each(False), self.each(self.t == 9), self.each({})

    def each(self, value):
        return dict.fromkeys(self.agents, value)


class Once(BaseCallback):
    def __init__(self, play, at=3):
        super().__init__()
        self.play = play
        self.at = at

    def _on_step(self):
        if self.n_calls == self.at:
            self.play()
        return True


def steps_seen(model):
    return stored(model).observations.vectors[0][0, 0].tolist()


ON_THE_VEC_ENV = {
    "reset": lambda model, game: model.env.reset(),
    "step": lambda model, game: model.env.step(np.zeros((1, 2), int)),
    "evaluate_policy": lambda model, game: evaluate_policy(model, model.env, 1),
    "a random team": lambda model, game: evaluate_agents("random", model.env, 1),
    "a random team on the raw env": lambda model, game: evaluate_agents("random", game, 1),
    "another model on the raw env": lambda model, game: build(IDQN, game).learn(3),
}
BY_HAND = {"raw reset": lambda model, game: game.reset(), "raw step": lambda model, game: game.step({})}


@pytest.mark.parametrize("name", ON_THE_VEC_ENV | BY_HAND)
@pytest.mark.parametrize("reset_num_timesteps", [False, True])
def test_playing_between_calls_starts_new_episodes(name, reset_num_timesteps):
    game = Counter()
    model = build(IDQN, game).learn(3)
    (ON_THE_VEC_ENV | BY_HAND)[name](model, game)
    assert steps_seen(model.learn(3, reset_num_timesteps=reset_num_timesteps)) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("name", ON_THE_VEC_ENV | BY_HAND)
def test_playing_in_a_callback_starts_new_episodes(name):
    game = Counter()
    model = build(IDQN, game)
    model.learn(6, Once(lambda: (ON_THE_VEC_ENV | BY_HAND)[name](model, game)))
    assert steps_seen(model) == [0, 1, 2, 0, 1, 2]


class Walk(gymnasium.Env):
    """It shows its place, and an episode takes four steps. Without ``has_clock``, only the place tells of play."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, has_clock):
        self.has_clock = has_clock
        self.n_resets = 0

    def reset(self, seed=None, options=None):
        self.n_resets += 1
        self.start = self.place = 10.0 * self.n_resets
        self.t = 0
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += 1
        self.t += self.has_clock
        return np.float32([self.place]), 0.0, self.place >= self.start + 4, False, {}


def walker(env):
    model = build(IDQN, env)
    env.n_resets = 0  # Building a model tries the env out.
    return model


@pytest.mark.parametrize("has_clock", [False, True])
@pytest.mark.parametrize(("at", "places"), [(3, [10, 11, 12, 30, 31]), (4, [10, 11, 12, 13, 40])])
def test_a_callback_that_resets_a_raw_gymnasium_env_starts_new_episodes(has_clock, at, places):
    env = Walk(has_clock)
    assert steps_seen(walker(env).learn(5, Once(env.reset, at))) == places


def test_a_callback_may_move_an_agent_within_its_episode():
    env = Walk(has_clock=True)
    model = walker(env).learn(4, Once(lambda: setattr(env, "place", 10.5), at=1))
    assert steps_seen(model) == [10, 11, 11.5, 12.5]


def test_sb3s_eval_callback_on_the_training_env_starts_new_episodes():
    env = Walk(has_clock=True)
    callback = EvalCallback(env, eval_freq=3, n_eval_episodes=1, verbose=0, warn=False)
    assert steps_seen(walker(env).learn(5, callback)) == [10, 11, 12, 40, 41]


def test_a_curriculum_leaves_the_episodes_alone():
    game = Counter()
    model = build(IDQN, game).learn(3, Once(lambda: setattr(game, "level", 0.5)))
    model.env.set_attr("level", 0.75)
    assert steps_seen(model.learn(3)) == [0, 1, 2, 3, 4, 5]


def test_a_stock_vec_env_is_watched_too():
    venv = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")])
    model = build(IDQN, venv)
    model.learn(4, Once(venv.reset))
    batch = stored(model)
    goes_on = batch.next_observations.vectors[0][0, :, :-1] == batch.observations.vectors[0][0, :, 1:]
    assert goes_on.all(0).tolist() == [True, True, False]


ON_A_TASK = {
    "nothing": (lambda env: None, [7]),
    "a new setting": (lambda env: env.set_attr("local_ratio", 0.1), [7]),
    "reset": (lambda env: env.reset(), []),
    "seed": (lambda env: env.seed(1), []),
    "a step of the bare task": (lambda env: env.unwrapped.step(np.zeros((1, 3), int)), []),
}


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
@pytest.mark.parametrize("in_a_callback", [False, True])
@pytest.mark.parametrize("name", ON_A_TASK)
def test_a_batched_tasks_episode_only_goes_on_if_nobody_has_used_the_task(name, in_a_callback):
    use, lengths = ON_A_TASK[name]
    model = build(IDQN, spread(1))
    model.learn(3, Once(lambda: use(model.env)) if in_a_callback else None)
    if not in_a_callback:
        use(model.env)
    assert [episode["l"] for episode in model.learn(4).ep_info_buffer] == lengths
    # The monitor's return and the agents' own are sums over the same steps.
    (episode,) = model.learn(3, reset_num_timesteps=False).ep_info_buffer
    assert episode["r"] == pytest.approx(episode["agents"].mean())


@pytest.mark.filterwarnings("ignore:Nothing has been learned")
def test_a_task_that_was_restarted_by_hand_starts_new_episodes():
    model = build(IDQN, spread(1)).learn(3)
    model.env.unwrapped.restart(np.array([0]))
    assert not model.learn(4).ep_info_buffer


def test_a_checkpoint_does_not_take_another_players_episodes_for_its_own():
    model = build(IDQN, spread()).learn(4)
    model.env.step(np.zeros((2, 3), int))
    loaded = load(saved(model), spread()).learn(14, reset_num_timesteps=False)
    assert [episode["l"] for episode in loaded.ep_info_buffer] == [7, 7]
    assert not loaded.replay_buffer.arrays["truncated"][:16].any()
