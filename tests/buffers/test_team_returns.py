"""Under VDN and QMIX, a return of several steps runs for as long as the team does."""

import pytest
from gymnasium.spaces import Discrete

from sb3_marl import QMIX, VDN
from sb3_marl.buffers import PrioritizedReplayBuffer
from tests.games import Game, team
from tests.helpers.buffers import sample
from tests.helpers.networks import td_targets

PLAIN = {"net_arch": [], "normalize_observations": False, "normalize_rewards": False}


class Shifts(Game):
    """``shifts[t]`` are the agents that act at step ``t``. An agent that leaves is terminated."""

    def __init__(self, shifts, **script):
        agents = sorted({agent for shift in shifts for agent in shift})
        super().__init__(team(*agents, action=Discrete(1)), length=len(shifts), terminal=True, **script)
        self.shifts = shifts

    def step(self, actions):
        observations, rewards, _, truncated, infos = super().step(actions)
        terminated = {agent: agent not in self.agents for agent in actions}
        return observations, rewards, terminated, truncated, infos

    def _present(self):
        return list(self.shifts[self.t])


def first_targets(algorithm, game, n_steps, next_value=0.0, **settings):
    """The agents' targets for the game's first step, if every team is worth ``next_value`` afterwards."""
    model = algorithm("MlpPolicy", game, n_steps=n_steps, buffer_size=9, policy_kwargs=PLAIN, seed=0, **settings)
    model.learn(game.length)
    model.policy.mixer_target.forward = lambda values, *_: values * 0 + next_value
    batch = sample(model, 64)
    is_first = batch.observations.vectors[0][0, 0] == 0
    return td_targets(model, batch)[:, is_first][:, 0].tolist()


def has_started(game, agent):
    return [float(game.t > 0)]


@pytest.mark.parametrize("buffer", [None, PrioritizedReplayBuffer])
@pytest.mark.parametrize("algorithm", [VDN, QMIX])
def test_the_team_keeps_what_a_member_earns_after_it_returns(algorithm, buffer):
    game = Shifts(["ab", "b", "ab"], observe=has_started, pay=lambda game, agent: 10.0 * ((game.t, agent) == (3, "a")))
    assert first_targets(algorithm, game, 3, gamma=1.0, replay_buffer_class=buffer) == [5, 5]


@pytest.mark.parametrize("algorithm", [VDN, QMIX])
def test_the_team_is_bootstrapped_when_only_a_member_that_returned_is_left(algorithm):
    game = Shifts(["ab", "b", "a", "a"], observe=has_started, pay=lambda game, agent: 0.0)
    assert first_targets(algorithm, game, 3, next_value=8.0, gamma=0.5) == [1, 1]


@pytest.mark.parametrize("algorithm", [VDN, QMIX])
def test_a_team_that_is_wiped_out_ends_there_while_its_opponents_go_on(algorithm):
    everyone = ["sheep_0", "wolf_0", "wolf_1"]
    game = Shifts([everyone, ["sheep_0"], everyone, everyone], observe=has_started)
    targets = first_targets(algorithm, game, 3, next_value=8.0, gamma=0.5, critic_scope="role")
    assert targets == [1 + 1 / 2 + 1 / 4 + 8 / 8, 1, 1]
