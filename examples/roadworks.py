"""Two crews book road repairs for one weekend. Two jobs clash if one closes the other's detour.

In each round, each crew books one of its own jobs, which cancels all that clash with it. The team's reward is the value
of the booked jobs. Each episode has new jobs and clashes. This is the maximum-weight independent set problem.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

#: What a repair is worth, in euros, and with how many others it clashes on average.
VALUES = (1000.0, 10_000.0)
MEAN_CLASHES = 3
#: The columns of a job's features.
VALUE, IS_OWN = range(2)


class Roadworks(ParallelEnv):
    """A crew sees the graph of the open jobs, and picks one of its own. With none left, it picks -1.

    :param jobs: the least and the largest number of jobs in an episode.
    """

    possible_agents = ["crew_0", "crew_1"]

    def __init__(self, jobs=(6, 10)):
        self.jobs = jobs
        self.metadata = {"name": "roadworks"}
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Dict(jobs=spaces.Graph(spaces.Box(0.0, np.inf, (2,)), edge_space=None))

    def action_space(self, agent):
        return spaces.Dict(book_jobs=spaces.Discrete(self.jobs[1] + 1, start=-1))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        n_jobs = self.rng.integers(self.jobs[0], self.jobs[1] + 1)
        clashes = np.triu(self.rng.random((n_jobs, n_jobs)) < MEAN_CLASHES / (n_jobs - 1), k=1)
        self.clashes = clashes | clashes.T
        self.values = self.rng.uniform(*VALUES, n_jobs)
        self.crews = self.rng.integers(len(self.possible_agents), size=n_jobs)
        self.agents = list(self.possible_agents)
        return self.observe()

    def step(self, actions):
        picked = [action["book_jobs"] for action in actions.values() if action["book_jobs"] >= 0]
        is_open = np.ones(len(self.values), bool)
        reward = 0.0
        # If the crews pick jobs that clash, the more valuable one is booked.
        for job in sorted(picked, key=lambda job: -self.values[job]):
            if is_open[job]:
                reward += self.values[job]
                is_open &= ~self.clashes[job]
                is_open[job] = False
        self.values = self.values[is_open]
        self.crews = self.crews[is_open]
        self.clashes = self.clashes[is_open][:, is_open]

        rewards = dict.fromkeys(self.agents, reward)
        terminated = dict.fromkeys(self.agents, not is_open.any())
        truncated = dict.fromkeys(self.agents, False)
        if not is_open.any():
            self.agents = []
        observations, infos = self.observe()
        return observations, rewards, terminated, truncated, infos

    def observe(self):
        links = np.argwhere(self.clashes)  # Each clash is two edges, one in each direction.
        observations = {}
        infos = {}
        for number, agent in enumerate(self.possible_agents):
            is_own = self.crews == number
            nodes = np.column_stack([self.values, is_own]).astype(np.float32)
            observations[agent] = {"jobs": spaces.GraphInstance(nodes, None, links)}
            mask = np.zeros(self.jobs[1] + 1, bool)
            mask[0] = not is_own.any()
            mask[1 : 1 + len(is_own)] = is_own
            infos[agent] = {"action_mask": mask}
        return observations, infos


def most_valuable(observations):
    """A rule to beat: book the most valuable job."""
    return {agent: _best_own(own["jobs"], own["jobs"].nodes[:, VALUE]) for agent, own in observations.items()}


def most_valuable_per_clash(observations):
    """A better rule: book the job with the most value for each job that it takes off the list, itself included."""
    actions = {}
    for agent, observation in observations.items():
        nodes, _, links = graph = observation["jobs"]
        n_clashes = 0 if links is None else np.bincount(links[:, 0], minlength=len(nodes))
        actions[agent] = _best_own(graph, nodes[:, VALUE] / (1 + n_clashes))
    return actions


def _best_own(graph, scores):
    own = np.flatnonzero(graph.nodes[:, IS_OWN])
    return {"book_jobs": int(own[scores[own].argmax()]) if len(own) else -1}
