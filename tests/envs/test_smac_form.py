"""Envs in the form of SMAC and EPyMARL."""

import pytest

from sb3_marl import MAPPO, QMIX, check_env, evaluate_agents, make_vec_env
from tests.envs.forms import Skirmish
from tests.games import UNIT
from tests.helpers import act
from tests.helpers.buffers import stored

SMALL = {"learning_starts": 4, "batch_size": 4, "buffer_size": 20, "seed": 0}


class FiveValues(Skirmish):
    def __init__(self, reward=5.0, terminated=False, truncated=False):
        super().__init__()
        self.reward, self.flags = reward, (terminated, truncated)
        self.seeds = []

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset()[0], {}

    def step(self, actions):
        last = super().step(actions)[1]
        return self.get_obs(), self.reward, *(last and flag for flag in self.flags), {}


@pytest.mark.parametrize(
    ("env", "bootstraps"),
    [
        (Skirmish(), False),
        (Skirmish({"episode_limit": True}), True),
        (Skirmish({"episode_limit": False}, dead_mask=[0, 0, 0]), False),
        (FiveValues(terminated=True), False),
        (FiveValues(truncated=True), True),
        (FiveValues(), True),
    ],
)
def test_time_limits_are_bootstrapped_and_dead_units_share_the_reward(env, bootstraps):
    model = QMIX("MlpPolicy", env, **SMALL).learn(8)
    assert (stored(model).discounts > 0).tolist() == [[True, bootstraps] * 4] * 2
    assert [returns.item() for returns in evaluate_agents(model, env, 1).returns.values()] == [10, 10]


def test_rewards_by_agent_and_the_seed():
    env = FiveValues(reward=[1.0, 2.0], truncated=True)
    result = evaluate_agents(MAPPO("MlpPolicy", env, n_steps=8, batch_size=8).learn(8), env, 1, seed=3)
    assert [returns.item() for returns in result.returns.values()] == [2, 4]
    assert 3 in env.seeds


def test_critics_can_read_the_state():
    venv = make_vec_env(Skirmish)
    MAPPO("MlpPolicy", venv, critic_scope="state", n_steps=8, batch_size=8).learn(8)
    assert venv.reset()["team.state"].tolist() == [[0, 7]]


@pytest.mark.parametrize("dead_mask", [[1, 0, 0], [0, 0, 0]])
def test_lists_in_and_a_list_out(dead_mask):
    env = Skirmish(dead_mask=dead_mask)
    model = QMIX("MlpPolicy", env, **SMALL)
    env.reset()
    for expected in ([2, 1], [0, 1]):
        actions = act(model, env.get_obs(), action_masks=env.get_avail_actions())
        assert actions == expected
        env.step(actions)


def test_check_env_names_the_form(capsys):
    report = check_env(Skirmish({"episode_limit": True}))
    assert report.errors == report.warnings == []
    assert "Form: SMAC" in capsys.readouterr().out


def test_continuous_actions_are_not_taken_for_choices():
    class Robot(Skirmish):
        def get_env_info(self):
            return super().get_env_info() | {"action_spaces": (UNIT, UNIT)}

    with pytest.raises(ValueError, match="continuous actions"):
        make_vec_env(Robot)
