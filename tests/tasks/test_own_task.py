"""A batched task that a user writes."""

import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary

from sb3_marl import MADDPG, check_env, make_vec_env
from sb3_marl.tasks import BatchedTask, Role
from tests.games import LINE, UNIT
from tests.helpers.buffers import stored


class Relay(BatchedTask):
    """Runner i ends at step i + 1; the judge, who may only choose 1, runs into the time limit."""

    def __init__(self, n_envs):
        judge = Role(1, Dict(observation=LINE, action_mask=MultiBinary(2)), Discrete(2))
        super().__init__(n_envs, {"runner": Role(2, LINE, UNIT), "judge": judge}, max_cycles=3)
        self.time = np.zeros((n_envs, 1))
        self._steps = "a name that the base class must leave to its users"

    def restart(self, copies):
        self.time[copies] = 0

    def observe(self):
        judged = {"observation": self.time[..., None], "action_mask": np.tile([0, 1], (self.num_envs, 1, 1))}
        return {"runner": np.tile(self.time[..., None], (1, 2, 1)), "judge": judged}

    def advance(self, actions):
        self.time += 1
        return {"runner": self.time, "judge": actions["judge"]}

    def terminated(self):
        return {"runner": self.time > [0, 1]}


def test_deaths_masks_and_time_limits_reach_the_learner():
    model = MADDPG("MlpPolicy", make_vec_env(f"{__name__}:Relay"), gamma=0.5, buffer_size=6).learn(6)
    batch = stored(model)
    assert model.agents == ["runner_0", "runner_1", "judge_0"]
    assert batch.rewards.tolist() == [[1, 0, 0] * 2, [1, 2, 0] * 2, [1, 1, 1] * 2]
    assert (batch.discounts * batch.observations.acting).tolist() == [[0] * 6, [0.5, 0, 0] * 2, [0.5] * 6]
    assert not check_env(Relay, verbose=False).errors


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("advance", {"runner": np.zeros(2), "judge": np.zeros((2, 1))}, r"shape \(2,\) for role 'runner'.*\(2, 2\)"),
        ("advance", {"runner": np.zeros((2, 2))}, r"returned the roles \['runner'\]"),
        ("observe", {"runner": np.zeros((2, 1))}, "entry for role 'runner' has shape"),
    ],
)
def test_a_wrong_result_names_the_method_and_the_role(method, result, message):
    task = Relay(2)
    task.reset()
    setattr(task, method, lambda *args: result)
    with pytest.raises(ValueError, match=message):
        task.step(np.ones((2, 3)))


def test_a_misspelt_argument_of_any_task_is_named():
    with pytest.raises(TypeError, match="no argument 'max_cycle'. Did you mean 'max_cycles'"):
        make_vec_env("batched/rescue", env_kwargs={"max_cycle": 3})
    with pytest.raises(TypeError, match="no argument 'has_turns'"):
        make_vec_env(Relay, env_kwargs={"has_turns": True})


def test_a_vector_of_floats_is_clipped_to_its_box():
    task = Relay(1)
    task.reset()
    task.advance = lambda actions: {"runner": actions["runner"][..., 0], "judge": actions["judge"]}
    assert task.step(np.array([[7.0, -0.5, 1]]))[3][0]["agent_rewards"].tolist() == [1, -0.5, 1]
