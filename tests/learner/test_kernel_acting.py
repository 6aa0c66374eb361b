"""Plain MLPs act in the kernel, on arrays. A hook on the actors makes them act in torch, the reference here."""

import copy
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn
from torch.nn.utils import parametrize, prune

from sb3_marl import IDQN, IPPO, MADDPG, MAPPO, MASAC, MixedTeams, make_vec_env
from sb3_marl.kernels.conditions import SWITCH
from sb3_marl.kernels.plans import Plan
from sb3_marl.networks.actors import Actors
from tests.games import Game, noise, team
from tests.helpers import act, same_weights
from tests.helpers.networks import first_layer

SEEN = Box(-9, 9, (3,))
MIXED = Dict(move=Box(-2, 1, (2,)), say=MultiDiscrete([2, 3]))
#: The groups are uneven and out of order, and e is in a block of its own.
GROUPS = {"first": ["a", "d"], "second": ["c"]}


def game(action=MIXED):
    spaces = team("a", "b", "c", "d", observed=SEEN, action=action) | {"e": (Box(-9, 9, (2,)), Discrete(4))}
    return Game(
        spaces,
        observe=noise,
        pay=lambda game, agent: game.rng.normal(3),
        inform=lambda game, agent: {"action_mask": np.array([1, game.t % 2, 0, 1])} if agent == "e" else {},
        stays={"b": (1, 3)},
    )


def with_random_weights(model):
    """With statistics from a few steps, too."""
    model.learn(8)
    for parameter in model.policy.parameters():
        parameter.data += 0.3 * th.randn_like(parameter)
    return model


def in_both_ways(model, ask, monkeypatch):
    th.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(Actors, "forward", None)
        in_kernel = ask()
    th.manual_seed(0)
    with model.policy.acting_actor.register_forward_hook(lambda *_: None):
        return in_kernel, ask()


def observations_of(model, n_copies):
    observation = {key: array.repeat(n_copies, axis=0) for key, array in model.collector.observation().items()}
    rng = np.random.default_rng(0)
    for key in ("block0.vector", "block1.vector"):
        observation[key] = rng.normal(0, 5, observation[key].shape).astype(np.float32)
    return observation


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    ("algorithm", "action", "settings", "policy_kwargs"),
    [
        (MADDPG, MIXED, {}, {"act_with_target": True}),
        (MADDPG, MIXED, {"policy_groups": GROUPS}, {"agent_index": True, "layer_norm": True}),
        (MASAC, MIXED, {"policy_groups": "by_role"}, {"activation_fn": nn.ELU, "normalize_observations": False}),
        (IDQN, Discrete(3), {"exploration_final_eps": 0.5}, {"net_arch": []}),
        (IDQN, MultiDiscrete([2, 3]), {"boltzmann_temperature": 3.0}, {"activation_fn": nn.Tanh}),
    ],
)
def test_off_policy_actions_are_torchs(algorithm, action, settings, policy_kwargs, deterministic, monkeypatch):
    settings = {"learning_starts": 4, "batch_size": 4, "buffer_size": 20, "seed": 0, "device": "cpu", **settings}
    model = with_random_weights(algorithm("MlpPolicy", game(action), policy_kwargs=policy_kwargs, **settings))
    observation = observations_of(model, 70)
    ours, torchs = in_both_ways(model, lambda: model.predict(observation, deterministic=deterministic)[0], monkeypatch)
    np.testing.assert_allclose(ours, torchs, atol=2e-4)


@pytest.mark.parametrize(
    ("algorithm", "settings", "policy_kwargs"),
    [
        (MAPPO, {"policy_groups": GROUPS}, {"agent_index": True, "activation_fn": nn.Tanh}),
        (IPPO, {"policy_groups": {"two": ["a", "c"], "more": ["b", "d"]}}, {"state_dependent_std": True}),
        (IPPO, {"policy_groups": "independent"}, {"normalize_values": False, "layer_norm": True}),
    ],
)
def test_decisions_are_torchs(algorithm, settings, policy_kwargs, monkeypatch):
    policy_kwargs = {"net_arch": [8, 8], **policy_kwargs}
    model = algorithm("MlpPolicy", game(), n_steps=8, n_epochs=1, policy_kwargs=policy_kwargs, device="cpu", **settings)
    observation = observations_of(with_random_weights(model), 20)
    observation["team.present"][::2, 2] = False
    ask = partial(model.policy.act, observation, (), sample=True, with_critics=True)
    ours, torchs = ({"actions": actions, **extras} for actions, extras, _ in in_both_ways(model, ask, monkeypatch))
    for name in ("actions", "values", "log_probs"):
        np.testing.assert_allclose(ours[name], torchs[name], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("env", ["batched/simple_spread", "batched/tictactoe"])
def test_values_of_states_and_of_turns_are_torchs(env, monkeypatch):
    scope = "state" if "spread" in env else "all"
    model = MAPPO("MlpPolicy", make_vec_env(env, 4), n_steps=2, n_epochs=1, critic_scope=scope, device="cpu")
    observation = with_random_weights(model).collector.observation()
    ask = partial(model.policy.act, observation, (), sample=False, with_critics=True)
    values = [extras["values"] for _, extras, _ in in_both_ways(model, ask, monkeypatch)]
    np.testing.assert_allclose(*values, rtol=1e-3, atol=1e-3)


def test_one_agent_acts_as_it_does_among_all_and_without_their_actors(monkeypatch):
    settings = {"policy_groups": GROUPS, "policy_kwargs": {"agent_index": True}, "learning_starts": 4, "batch_size": 4}
    model = with_random_weights(MADDPG("MlpPolicy", game(Box(-1, 1, (2,))), buffer_size=20, device="cpu", **settings))
    observations = {agent: SEEN.sample() for agent in "abcd"}
    together = act(model, observations)
    for agent in "abcd":
        np.testing.assert_allclose(act(model, {agent: observations[agent]})[agent], together[agent], atol=1e-5)
    chains = []
    forward = Plan.forward
    monkeypatch.setattr(Plan, "forward", lambda plan, *given: chains.append(plan.chain) or forward(plan, *given))
    act(model, {"d": observations["d"]})
    assert [(chain.n_slots, chain.n_members) for chain in chains] == [(1, 1)]


def test_acting_follows_weights_that_are_changed_replaced_or_copied():
    plain = {"net_arch": [], "normalize_observations": False}
    model = MADDPG("MlpPolicy", Game(team("a", action=Box(-1, 1, (1,)))), policy_kwargs=plain, device="cpu")
    layer = first_layer(model.policy.actor)

    def output(model):
        return np.arctanh(act(model, {"a": np.zeros(1, np.float32)})["a"].item())

    layer.bias.data.fill_(0.1)
    assert output(model) == pytest.approx(0.1)
    layer.bias.data = th.full_like(layer.bias, 0.2)
    assert output(model) == pytest.approx(0.2)
    layer.bias = nn.Parameter(th.full_like(layer.bias, 0.3))
    assert output(model) == pytest.approx(0.3)
    twin = copy.deepcopy(model)
    first_layer(twin.policy.actor).bias.data.fill_(0.4)
    assert [output(model), output(twin)] == pytest.approx([0.3, 0.4])


def test_acting_follows_layers_that_are_pruned_parametrized_or_removed():
    model = MADDPG("MlpPolicy", Game(team("a", action=Box(-1, 1, (1,)))), policy_kwargs={"net_arch": []}, device="cpu")
    layer = first_layer(model.policy.actor)
    layer.weight.data.fill_(0.2)
    layer.bias.data.fill_(0.1)
    model.policy.get_buffer("normalizer.blocks.0.scale").fill_(2.0)

    def output():
        return np.arctanh(act(model, {"a": np.ones(1, np.float32)})["a"].item())

    prune.identity(layer, "weight")
    assert output() == pytest.approx(0.5)
    prune.remove(layer, "weight")
    assert output() == pytest.approx(0.5)
    model.policy.normalizer = None
    assert output() == pytest.approx(0.3)
    parametrize.register_parametrization(layer, "weight", nn.Hardtanh(0.0, 0.1))
    assert output() == pytest.approx(0.2)


def test_acting_follows_an_activations_options_and_the_switch(monkeypatch):
    options = {"net_arch": [1], "normalize_observations": False, "activation_fn": nn.LeakyReLU}
    model = MADDPG("MlpPolicy", Game(team("a", action=Box(-1, 1, (1,)))), policy_kwargs=options, device="cpu")
    for name, parameter in model.policy.actor.named_parameters():
        parameter.data.fill_("weight" in name)

    def output():
        return np.arctanh(act(model, {"a": -np.ones(1, np.float32)})["a"].item())

    assert output() == pytest.approx(-0.01)
    (activation,) = (layer for layer in model.policy.actor.modules() if isinstance(layer, nn.LeakyReLU))
    activation.negative_slope = 0.5
    assert output() == pytest.approx(-0.5)
    monkeypatch.setenv(SWITCH, "0")
    monkeypatch.setattr(Plan, "forward", None)
    assert output() == pytest.approx(-0.5)


def test_observations_of_another_shape_never_reach_the_kernel():
    model = with_random_weights(IPPO("MlpPolicy", game(), n_steps=8, n_epochs=1, device="cpu"))
    observation = observations_of(model, 2)
    observation["block0.vector"] = observation["block0.vector"][..., :2]
    with pytest.raises(ValueError, match="Expected observations of shape"):
        model.policy.act(observation, (), sample=False)


def on_spread(**settings):
    env = make_vec_env("batched/simple_spread", 3, env_kwargs={"max_cycles": 4})
    return MAPPO("MlpPolicy", env, n_steps=10, n_epochs=1, seed=0, device="cpu", **settings)


@pytest.mark.parametrize("scope", ["all", "state"])
def test_values_that_wait_for_a_block_are_those_that_a_callback_finds_at_each_step(scope, monkeypatch):
    monkeypatch.setattr("sb3_marl.buffers.rollouts.BYTES_PER_DRAW", 5000)  # A few steps.
    seen = []

    def watch(found, _):
        stored = found["rollout_buffer"].arrays["values"][found["n_steps"]]
        seen.append(found["values"])
        return np.array_equal(stored, found["values"])

    watched = on_spread(critic_scope=scope).learn(81, watch)
    unwatched = on_spread(critic_scope=scope).learn(81)
    assert same_weights(watched, unwatched)
    assert np.all(seen[20:])
    np.testing.assert_array_equal(unwatched.rollout_buffer.arrays["values"][:7], seen[20:])
    steps = {key: array[6] for key, array in unwatched.rollout_buffer.arrays.items()}
    _, extras, _ = unwatched.policy.act(steps, (), sample=False, with_critics=True)
    np.testing.assert_array_equal(extras["values"], seen[-1])


def test_critics_that_change_between_runs_leave_the_stored_values_alone():
    changed, kept = (on_spread().learn(45) for _ in range(2))
    first_layer(changed.policy.critic[0]).weight.data.zero_()
    np.testing.assert_array_equal(changed.rollout_buffer.arrays["values"], kept.rollout_buffer.arrays["values"])


def test_critics_that_a_contests_callback_changes_leave_earlier_values_alone():
    def stored_values(shift):
        settings = {"n_steps": 8, "n_epochs": 1, "device": "cpu"}
        env = make_vec_env("batched/simple_push", 2, env_kwargs={"max_cycles": 50})
        teams = MixedTeams({"agent_0": (MAPPO, settings), "adversary_0": (IPPO, settings)}, env, seed=0)
        model, _ = teams.model_for("agent_0")

        def change(*_):
            if teams.num_timesteps == 26:
                first_layer(model.policy.critic[0]).bias.data += shift
            return True

        teams.learn(28, change)
        return model.rollout_buffer.arrays["values"][:6]

    changed, kept = stored_values(1.0), stored_values(0.0)
    np.testing.assert_array_equal(changed[:5], kept[:5])
    assert (changed[5] != kept[5]).all()


def test_nan_logits_still_give_an_allowed_action():
    model = IPPO("MlpPolicy", make_vec_env("batched/tictactoe"), device="cpu")
    first_layer(model.policy.actor).bias.data.fill_(np.nan)
    observation = {"observation": np.zeros((3, 3, 2), np.int8), "action_mask": np.arange(9) == 4}
    assert act(model, {"player_1": observation}) == {"player_1": 4}


def test_acting_keeps_to_float32_under_another_default():
    model = with_random_weights(IPPO("MlpPolicy", game(), n_steps=8, n_epochs=1, device="cpu"))
    observation = observations_of(model, 2)
    th.set_default_dtype(th.float64)
    try:
        actions, _, _ = model.policy.act(observation, (), sample=True)
    finally:
        th.set_default_dtype(th.float32)
    assert actions.dtype == np.float32
