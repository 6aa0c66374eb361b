"""Small envs in forms other than PettingZoo's. Each shows the step as its observation, and refuses illegal actions."""

import gymnasium
import numpy as np
from gymnasium import spaces

from sb3_marl import make_vec_env
from tests.games import LINE

THREE = spaces.Discrete(3)


def seen(t):
    return np.array([t], np.float32)


def only(action):
    return np.arange(3) == action


def legal_moves(observation, rng):
    """A random allowed action for each agent of each copy, where all agents have one Discrete space."""
    masks = observation["block0.mask"]
    return np.where(masks, rng.random(masks.shape), -1).argmax(axis=-1)


def outcomes(env, n_steps):
    """``(rewards, terminated, truncated)`` by agent for each step, when everyone takes action 0."""
    venv = make_vec_env(env)
    venv.reset()
    infos = [venv.step(np.zeros((1, *venv.action_space.shape), int))[3][0] for _ in range(n_steps)]
    return [tuple(info[f"agent_{key}"].tolist() for key in ("rewards", "terminated", "truncated")) for info in infos]


class Relay:
    """RLlib's results. "a" terminates at step 1, "c" joins at step 2, and only "__all__" tells of the end at step 3."""

    CAST = ["ab", "b", "bc", "bc"]
    terminal = False

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys("ab", seen(0)), {}

    def step(self, actions):
        assert sorted(actions) == list(self.CAST[self.t])
        self.t += 1
        last = self.t == 3
        observations = dict.fromkeys(self.CAST[self.t], seen(self.t))
        rewards = {agent: {"a": 1.0, "b": 2.0, "c": 3.0}[agent] for agent in actions}
        terminated = {"a": True} if self.t == 1 else {}
        terminated["__all__"] = last and self.terminal
        return observations, rewards, terminated, {"__all__": last}, {"__common__": {"t": self.t}}


class Skirmish:
    """SMAC's form. Unit 0 may only take action 2, and is dead from step 1 on. Unit 1 may only take action 1."""

    def __init__(self, end_info=None, dead_mask=(1, 0, 0)):
        self.end_info = end_info or {}
        self.dead_mask = dead_mask

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 1, "state_shape": 2, "episode_limit": 2}

    def get_obs(self):
        return [seen(self.t), seen(self.t)]

    def get_state(self):
        return np.array([self.t, 7.0])

    def get_avail_actions(self):
        return [[0, 0, 1] if self.t == 0 else self.dead_mask, [0, 1, 0]]

    def reset(self):
        self.t = 0
        return self.get_obs(), self.get_state()

    def step(self, actions):
        assert actions == [2 if self.t == 0 else 0, 1]
        self.t += 1
        return 5.0, self.t == 2, self.end_info if self.t == 2 else {}


class Pair(gymnasium.Env):
    """Tuple spaces. Driver 0 terminates at step 1 if rewards are its own. The legal actions change at every step."""

    observation_space = spaces.Tuple([LINE, LINE])
    action_space = spaces.Tuple([THREE, THREE])

    def __init__(self, shared_reward=False):
        self.shared_reward = shared_reward

    def legal(self):
        return (self.t + 1) % 3, (self.t + 2) % 3

    def info(self):
        return {"action_mask": [only(action) for action in self.legal()]}

    def reset(self, seed=None, options=None):
        self.t = 0
        return (seen(0), seen(0)), self.info()

    def step(self, actions):
        assert actions == self.legal()
        assert all(type(action) is int for action in actions)
        self.t += 1
        reward = 4.0 if self.shared_reward else [1.0, 2.0]
        terminated = False if self.shared_reward else [True, False]
        return (seen(self.t), seen(self.t)), reward, terminated, self.t == 3, self.info()


class Maze(gymnasium.Env):
    """One agent with sb3-contrib's method, which fails once the game is over."""

    observation_space = LINE
    action_space = THREE

    def action_masks(self):
        return only([2, 1, 2][self.t])

    def reset(self, seed=None, options=None):
        self.t = 0
        return seen(0), {}

    def step(self, action):
        assert self.action_masks()[action]
        self.t += 1
        return seen(self.t), 1.0, self.t == 3, False, {}
