"""Numbers and sizes that would spoil a run."""

import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box

from sb3_marl import VDN
from sb3_marl.extend import OnPolicyLearner
from tests.families import action_for, each_base, each_family
from tests.games import Game, team
from tests.helpers import ONE, finite


def spoiled(good, bad):
    return lambda game, agent: bad if agent == "b" and len(game.history) == 23 else good


@each_base
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"observe": spoiled(ONE, ONE * np.nan)}, "observation of agent 'b' at step 23 holds NaN"),
        ({"observe": spoiled(ONE, ONE * np.inf)}, "observation of agent 'b' at step 23 holds NaN, infinity"),
        ({"observe": spoiled(ONE, np.ones(2))}, r"observation of agent 'b' at step 3 of an episode has shape \(2,\)"),
        ({"observe": spoiled(ONE, "high")}, "observation of agent 'b' at step 3 of an episode holds str"),
        ({"pay": spoiled(1, np.nan)}, "reward of agent 'b' at step 23 is nan"),
        ({"pay": spoiled(1, -np.inf)}, "reward of agent 'b' at step 23 is -inf"),
        ({"pay": spoiled(1, [1, 2])}, r"reward of agent 'b' at step 3 of an episode is \[1, 2\]"),
    ],
)
def test_a_bad_value_names_agent_and_step_and_loses_nothing(make_model, algorithm, script, message, tmp_path):
    model = make_model(Game(**script))
    with pytest.raises(ValueError, match=message):
        model.learn(40)
    model.save(tmp_path / "model", include=model.extras)
    loaded = algorithm.load(tmp_path / "model", Game())
    loaded.learn(0, reset_num_timesteps=False)
    assert (
        loaded.rollout_buffer.pos + 18 if issubclass(algorithm, OnPolicyLearner) else loaded.replay_buffer.size()
    ) == 22
    assert finite(loaded.learn(8, reset_num_timesteps=False))


@each_base
@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ({"a": ONE, "B": ONE}, "Unknown agent 'B'. Did you mean 'b'"),
        ({"b": np.ones(3)}, r"observation of agent 'b' has shape \(3,\) where its space declares \(1,\)"),
        ({"b": ONE * np.nan}, "observation of agent 'b' holds NaN"),
        (({"a": ONE}, {}), r"reset\(\) returns \(observations, infos\)"),
    ],
)
def test_predict_refuses_bad_input(make_model, observations, message):
    with pytest.raises(ValueError, match=message):
        make_model(Game()).predict(observations)


@each_family
def test_a_loss_that_overflows_is_not_applied(make_model, algorithm, tmp_path):
    game = Game(team("a", "b", action=action_for(algorithm)), pay=lambda game, agent: 1e30 if agent == "b" else 1)
    model = make_model(
        game,
        policy_kwargs={"normalize_values" if issubclass(algorithm, OnPolicyLearner) else "normalize_rewards": False},
    )
    # A mixer's loss is the whole team's.
    agent = "'a'" if issubclass(algorithm, VDN) else "'b'"
    with pytest.raises(FloatingPointError, match=f"loss of agent {agent} .* at step (6|14).*can still be saved"):
        model.learn(40)
    model.save(tmp_path / "model")
    assert finite(algorithm.load(tmp_path / "model"))


@each_base
def test_a_buffer_beyond_memory_is_refused_before_any_allocation(make_model):
    game = Game(team(*range(20), observed=Box(0, 255, (84, 84, 3), np.uint8)))
    tracemalloc.start()
    try:
        with pytest.raises(
            ValueError, match="1,000,000 steps for 20 agents needs (847|423).[0-9] GB.*Lower (buffer_size|n_steps)"
        ):
            make_model(game, "CnnPolicy", replay={"buffer_size": 1_000_000}, rollout={"n_steps": 1_000_000})
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@each_base
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "no argument 'gama'. Did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be a finite number of at least 0 and at most 1"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a finite number"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        (
            {"replay": {"train_freq": (1, "epsiode")}, "rollout": {"n_epochs": 0}},
            "Did you mean 'episode'|n_epochs must",
        ),
        ({"policy": "MLP"}, "policy cannot be 'MLP'.*'MlpPolicy'"),
        ({"policy_kwargs": {"netarch": [8]}}, "no argument 'netarch'. Did you mean 'net_arch'"),
        ({"policy_kwargs": {"net_arch": 64}}, "net_arch must be a list of widths"),
        ({"action_noise": 0.1}, "action_noise for agent 'a' is 0.1. Pass GaussianNoise|no argument 'action_noise'"),
    ],
)
def test_a_wrong_argument_is_refused_with_its_fix(make_model, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(Game(), **settings)
