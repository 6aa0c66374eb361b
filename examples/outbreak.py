"""Two vets contain a livestock disease that spreads along the contacts between farms.

A farm infects each healthy contact with that contact's daily chance. Each vet serves half of the farms, and vaccinates
one of them a day. The team loses the animals of every farm that gets infected. Each episode has a new map.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

#: A farm has contacts with its nearest neighbours, and with those to whom it is one of the nearest.
NEAREST = 2
HERDS = (20, 200)
DAILY_CHANCES = (0.1, 0.9)
N_OUTBREAKS = 2
#: The columns of a farm's features.
HERD, INFECTED, VACCINATED, SERVED = range(4)


class Outbreak(ParallelEnv):
    """A vet sees the graph of all farms, and picks one that it serves, or -1 for none.

    :param farms: the least and the largest number of farms.
    """

    possible_agents = ["vet_0", "vet_1"]

    def __init__(self, farms=(6, 10)):
        self.farms = farms
        self.metadata = {"name": "outbreak", "max_nodes": farms[1], "max_edges": 2 * NEAREST * farms[1]}
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Dict(farms=spaces.Graph(spaces.Box(0.0, np.inf, (4,)), spaces.Box(0.0, 1.0, (1,))))

    def action_space(self, agent):
        return spaces.Dict(vaccinate_farms=spaces.Discrete(self.farms[1] + 1, start=-1))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        n_farms = self.rng.integers(self.farms[0], self.farms[1] + 1)
        places = self.rng.random((n_farms, 2))
        nearest = np.linalg.norm(places[:, None] - places, axis=2).argsort(axis=1)[:, 1 : NEAREST + 1]
        has_contact = np.zeros((n_farms, n_farms), bool)
        np.put_along_axis(has_contact, nearest, True, axis=1)
        chances = np.triu(self.rng.uniform(*DAILY_CHANCES, has_contact.shape) * (has_contact | has_contact.T))
        self.chances = chances + chances.T
        self.herds = self.rng.integers(*HERDS, n_farms)
        self.vets = self.rng.permutation(n_farms) % len(self.possible_agents)
        self.infected = self.rng.permutation(n_farms) < N_OUTBREAKS
        self.vaccinated = np.zeros(n_farms, bool)
        self.agents = list(self.possible_agents)
        return self.observe()

    def step(self, actions):
        for action in actions.values():
            if action["vaccinate_farms"] >= 0:
                self.vaccinated[action["vaccinate_farms"]] = True
        risks = 1 - (1 - self.chances[self.infected]).prod(axis=0)
        struck = self.healthy() & (self.rng.random(len(risks)) < risks)
        self.infected |= struck

        is_contained = not self.chances[self.infected][:, self.healthy()].any()
        rewards = dict.fromkeys(self.agents, -float(self.herds[struck].sum()))
        terminated = dict.fromkeys(self.agents, is_contained)
        truncated = dict.fromkeys(self.agents, False)
        if is_contained:
            self.agents = []
        observations, infos = self.observe()
        return observations, rewards, terminated, truncated, infos

    def healthy(self):
        return ~self.infected & ~self.vaccinated

    def observe(self):
        links = np.argwhere(self.chances)  # Each contact is two edges, one in each direction.
        edges = self.chances[self.chances > 0, None].astype(np.float32)
        observations = {}
        infos = {}
        for number, agent in enumerate(self.possible_agents):
            served = self.vets == number
            nodes = np.column_stack([self.herds, self.infected, self.vaccinated, served]).astype(np.float32)
            observations[agent] = {"farms": spaces.GraphInstance(nodes, edges, links)}
            mask = np.zeros(self.farms[1] + 1, bool)
            mask[1 : 1 + len(served)] = served & self.healthy()
            mask[0] = not mask.any()
            infos[agent] = {"action_mask": mask}
        return observations, infos


def most_at_risk(observations, onward=0.0):
    """The rule to beat: vaccinate the farm that is expected to lose the most animals today.

    :param onward: also count, by this weight, what that farm would then cost its healthy contacts the next day.
    """
    actions = {}
    for agent, observation in observations.items():
        nodes, edges, links = observation["farms"]
        chances = np.zeros((len(nodes), len(nodes)))
        chances[links[:, 0], links[:, 1]] = edges[:, 0]
        healthy = (nodes[:, INFECTED] == 0) & (nodes[:, VACCINATED] == 0)
        risks = healthy * (1 - (1 - chances[nodes[:, INFECTED] > 0]).prod(axis=0))
        at_stake = nodes[:, HERD] + onward * chances @ (nodes[:, HERD] * healthy * (1 - risks))
        # A vet with no farm at risk today takes the one that is most at risk tomorrow.
        urgency = (risks + 1e-3 * chances @ risks) * at_stake
        choices = np.flatnonzero(healthy & (nodes[:, SERVED] > 0))
        actions[agent] = {"vaccinate_farms": int(choices[urgency[choices].argmax()]) if len(choices) else -1}
    return actions
