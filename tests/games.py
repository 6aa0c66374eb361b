"""Tiny envs with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_marl.tasks import BatchedTask, Role

UNIT = spaces.Box(-1.0, 1.0, (1,))
LINE = spaces.Box(-np.inf, np.inf, (1,))
#: -1, 0 or 1, in an array like ``UNIT``'s. Q-learners take it too.
THREE_LEVELS = spaces.MultiDiscrete([3], start=[-1])


class Game(ParallelEnv):
    """A scripted env. ``observe``, ``pay`` and ``inform`` get the game and an agent; the rest is a timetable.

    :param spaces_by_agent: ``{agent: (observation space, action space)}``.
    :param stays: ``{agent: (step at which it joins, step at which it terminates)}``; others play throughout.
    :param terminal: whether the last step is a termination, and not a time limit.
    """

    metadata = {"name": "game"}
    render_mode = None

    def __init__(
        self,
        spaces_by_agent=None,
        length=5,
        observe=lambda game, agent: np.ones(1, np.float32),
        pay=lambda game, agent: 1.0,
        inform=lambda game, agent: {},
        stays=None,
        terminal=False,
    ):
        self.spaces_by_agent = spaces_by_agent or team("a", "b")
        self.possible_agents = list(self.spaces_by_agent)
        self.length, self.terminal = length, terminal
        self.observe, self.pay, self.inform = observe, pay, inform
        self.stays = dict.fromkeys(self.possible_agents, (0, np.inf)) | (stays or {})
        self.rng = np.random.default_rng(0)
        #: ``(step of the episode, actions)`` for every step so far.
        self.history = []

    def observation_space(self, agent):
        return self.spaces_by_agent[agent][0]

    def action_space(self, agent):
        return self.spaces_by_agent[agent][1]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.actions = 0, {}
        self.agents = self._present()
        return self._each(self.observe, self.agents), self._each(self.inform, self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.history.append((self.t, actions))
        self.t, self.actions = self.t + 1, actions
        last = self.t == self.length
        terminated = {agent: self.t == self.stays[agent][1] or (last and self.terminal) for agent in actions}
        truncated = {agent: last and not terminated[agent] for agent in actions}
        self.agents = [] if last else self._present()
        seen = list(dict.fromkeys([*actions, *self.agents]))
        observations, infos = self._each(self.observe, seen), self._each(self.inform, seen)
        return observations, self._each(self.pay, actions), terminated, truncated, infos

    def actions_of(self, agent):
        return [actions[agent] for _, actions in self.history if agent in actions]

    def _present(self):
        return [agent for agent, (joins, leaves) in self.stays.items() if joins <= self.t < leaves]

    def _each(self, function, agents):
        return {agent: function(self, agent) for agent in agents}


class Timetable(Game):
    """Only some agents act at each step. All that have not ended observe the step's number, and all get rewards.

    :param movers: for each step, the one-letter ids of those who act.
    :param deaths: ``{agent: the step after which it terminates}``.
    :param action: everyone's action space, unless ``spaces_by_agent`` is given.
    """

    def __init__(self, movers, spaces_by_agent=None, deaths=None, has_turns=False, action=UNIT, **script):
        script = {"observe": clock, "pay": lambda game, agent: float(game.t), "terminal": True} | script
        super().__init__(spaces_by_agent or team(*sorted(set("".join(movers))), action=action), len(movers), **script)
        self.movers = movers
        self.deaths = deaths or {}
        self.metadata = {"name": "timetable", "has_turns": has_turns}

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.agents = list(self.movers[0])
        return self._each(self.observe, self.possible_agents), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.history.append((self.t, actions))
        self.t += 1
        is_last = self.t == self.length
        self.agents = [] if is_last else list(self.movers[self.t])
        living = [agent for agent in self.possible_agents if self.t <= self.deaths.get(agent, np.inf)]
        terminated = {agent: self.t == self.deaths.get(agent) or (is_last and self.terminal) for agent in living}
        truncated = {agent: is_last and not terminated[agent] for agent in living}
        return self._each(self.observe, living), self._each(self.pay, self.possible_agents), terminated, truncated, {}


def team(*agents, observed=LINE, action=UNIT):
    return dict.fromkeys(agents, (observed, action))


def clock(game, agent):
    return np.array([game.t], np.float32)


def noise(game, agent):
    """A sample of the agent's observation space that follows the game's seed."""
    space = game.observation_space(agent)
    space.seed(int(game.rng.integers(2**31)))
    return space.sample()


class Signalling(BatchedTask):
    """Agent 0 sees one of three symbols and says a word. The reward is 1 if agent 1 then names the symbol."""

    BLANK = 3

    def __init__(self, n_envs):
        super().__init__(n_envs, {"agent": Role(2, spaces.Discrete(4), spaces.Discrete(3))}, max_cycles=2)
        self.secret, self.word, self.time = np.zeros((3, n_envs), int)

    def restart(self, copies):
        self.secret[copies], self.time[copies] = self.rng.integers(3, size=len(copies)), 0

    def observe(self):
        speaking = self.time == 0
        seen = np.where(speaking, self.secret, self.BLANK), np.where(speaking, self.BLANK, self.word)
        return {"agent": np.column_stack(seen)}

    def advance(self, actions):
        self.time += 1
        self.word[:], guess = actions["agent"].T
        return {"agent": ((self.time == 2) & (guess == self.secret))[:, None]}

    def terminated(self):
        return {"agent": self.time[:, None] == 2}


def one_shot(spaces_by_agent, pay, **script):
    return Game(spaces_by_agent, length=1, terminal=True, pay=pay, **script)
