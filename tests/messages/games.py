"""Games in which what one agent sees must reach another."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv

from sb3_marl.tasks import BatchedTask, Role
from tests.games import Game, noise, team

SEEN = Box(-1, 1, (2,))


class Secret(BatchedTask):
    """Only the spy sees a sign, and only the guesser's guess counts. They have unlike spaces.

    :param delay: the sign shows at the first step, and the guess counts this many steps later.
    :param has_turns: the spy waits while the guesser acts.
    """

    def __init__(self, n_envs, continuous=False, delay=0, has_turns=False):
        guess = Box(-1, 1, (1,)) if continuous else Discrete(2)
        roles = {"spy": Role(1, Box(-1, 1, (1,)), Discrete(1)), "guesser": Role(1, SEEN, guess)}
        super().__init__(n_envs, roles, delay + 1, has_turns=has_turns)
        self.sign, self.time = np.zeros((2, n_envs, 1), int)

    def restart(self, copies):
        self.sign[copies, 0] = self.rng.choice([-1, 1], len(copies))
        self.time[copies] = 0

    def observe(self):
        return {"spy": (self.sign * (self.time == 0))[..., None] * 1.0, "guesser": self.time[..., None] * np.ones(2)}

    def acting(self):
        return {"guesser": np.ones_like(self.time, bool)}

    def advance(self, actions):
        self.time += 1
        is_right = (actions["guesser"].reshape(-1, 1) > 0) == (self.sign > 0)
        return dict.fromkeys(["spy", "guesser"], is_right * (self.time == self.max_cycles) * 1.0)

    def terminated(self):
        return dict.fromkeys(["spy", "guesser"], self.time == self.max_cycles)


def robots(n):
    return [f"robot_{number}" for number in range(n)]


def with_flags(n):
    return Dict(own=SEEN, neighbors=MultiBinary(n))


def noisy(agents, observed=SEEN, action=SEEN, **script):
    return Game(team(*agents, observed=observed, action=action), observe=noise, **script)


def observations_of(agents, hears=None, seed=0):
    """:param hears: ``{listener: speakers}``, which become its flags of neighbours."""
    rng = np.random.default_rng(seed)
    own = {agent: rng.uniform(-1, 1, 2).astype(np.float32) for agent in agents}
    if hears is None:
        return own
    return {
        agent: {"own": own[agent], "neighbors": np.int8([other in hears.get(agent, ()) for other in agents])}
        for agent in agents
    }


def links_of(predict, observations):
    """Each ``(listener, speaker)`` for which a change of the speaker's observation changes the listener's action."""
    before = predict(observations)
    links = set()
    for speaker, own in observations.items():
        changed = own | {"own": -own["own"]} if isinstance(own, dict) else -own
        after = predict(observations | {speaker: changed})
        links |= {(agent, speaker) for agent in before if agent != speaker and np.any(before[agent] != after[agent])}
    return links


class Whisper(AECEnv):
    """The guesser moves twice. Before its second move, the waiting spy's observation changes to ``sign``."""

    metadata = {"name": "whisper"}
    possible_agents = ["spy", "guesser", "bystander"]
    render_mode = None

    def __init__(self, sign):
        self.sign = sign
        self.guesses = []

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return SEEN

    def observe(self, agent):
        return np.full(2, self.sign * (agent == "spy" and self.t == 1), np.float32)

    def reset(self, seed=None, options=None):
        self.t = 0
        self.agents = list(self.possible_agents)
        self.agent_selection = "guesser"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.guesses.append(action)
        self.t += 1
        self.terminations = dict.fromkeys(self.agents, self.t == 2)
        return None
