"""The VMAS adapter beside VMAS itself."""

import sys

import numpy as np
import pytest
import torch as th

from sb3_marl import MADDPG, evaluate_agents, make_vec_env
from tests.helpers import finite, same_weights

vmas = pytest.importorskip("vmas")
SMALL = {"learning_starts": 12, "batch_size": 8, "buffer_size": 100, "seed": 0}


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        ("balance", {}),
        ("simple_speaker_listener", {"continuous_actions": False, "dict_spaces": True}),
        ("simple_reference", {"continuous_actions": False, "multidiscrete_actions": True}),
    ],
)
def test_steps_are_those_of_vmas(scenario, options):
    ours = make_vec_env(f"vmas/{scenario}", 3, env_kwargs={"max_steps": 4, **options}).unwrapped
    theirs, team = vmas.make_env(scenario, 3, **options | {"dict_spaces": True}), ours.sb3_marl_roster
    ours.rng = np.random.default_rng(0)
    ours.reset()
    theirs.reset(seed=int(np.random.default_rng(0).integers(2**32)))
    for step in range(1, 5):
        actions = np.array([ours.action_space.sample() for _ in range(3)])
        observation, _, dones, infos = ours.step(actions)
        expected, rewards, *_ = theirs.step({a: th.tensor(actions[:, team.columns_of(a)]) for a in team.agents})
        assert dones.tolist() == [step == 4] * 3
        if step == 4:
            observation = {key: np.stack([info["terminal_observation"][key] for info in infos]) for key in observation}
            assert all(info["agent_truncated"].all() for info in infos)
        for agent in team.agents:
            np.testing.assert_allclose(team.unpack(observation, agent), expected[agent], atol=1e-6)
            np.testing.assert_allclose([info["agent_rewards"][team.index[agent]] for info in infos], rewards[agent])


def test_a_copy_that_ends_restarts_alone():
    env = make_vec_env("vmas/navigation", 3, seed=0, env_kwargs={"n_agents": 1})
    env.reset()
    (agent,) = env.unwrapped.env.agents
    agent.state.pos[1] = agent.goal.state.pos[1]
    before = agent.state.pos.clone()
    _, _, dones, infos = env.step(np.zeros((3, 2)))
    assert dones.tolist() == [False, True, False]
    assert infos[1]["agent_terminated"].all()
    assert (agent.state.pos == before).all(1).tolist() == [True, False, True]


def test_trains_by_name_or_as_a_built_env_and_resumes(tmp_path):
    named = make_vec_env("vmas/balance", 4, env_kwargs={"max_steps": 5})
    first, second = (
        MADDPG("MlpPolicy", e, **SMALL).learn(28) for e in (named, vmas.make_env("balance", 4, max_steps=5))
    )
    assert same_weights(first, second)
    assert evaluate_agents(first, named, 4).lengths.max() == 5
    first.save(tmp_path / "model", include=["replay_buffer"])
    assert finite(MADDPG.load(tmp_path / "model", named).learn(8, reset_num_timesteps=False))


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'navigation'"):
        make_vec_env("vmas/navigaton")
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3_marl\[vmas\]'"):
        make_vec_env("vmas/navigation")
