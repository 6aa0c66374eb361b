"""A user's own torch modules as actors and critics."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from torch import nn

from sb3_marl import HAPPO, IDQN, MADDPG, MAPPO, MASAC, QMIX, CheckpointError, CounterfactualMADDPG, load
from tests.deployment.actors import OFF, ON, check_module, game, shaken
from tests.games import Game, noise, team
from tests.helpers import act, same_weights, values_of, weights

VECTOR = Box(-1, 1, (3,))
PUSH = Box(-1, 1, (2,))
AGENTS = ["a_0", "a_1", "b_0", "b_1"]


class Mlp(nn.Sequential):
    def __init__(self, n_inputs, n_outputs, width=8):
        super().__init__(nn.Linear(n_inputs, width), nn.ReLU(), nn.Linear(width, n_outputs))


class Normed(nn.Sequential):
    def __init__(self, n_inputs, n_outputs):
        super().__init__(nn.BatchNorm1d(n_inputs), nn.Dropout(0.5), nn.Linear(n_inputs, n_outputs))


BOTH = {"actor_class": Mlp, "critic_class": Mlp}


def as_mlp(state):
    """One agent's built-in weights, under ``Mlp``'s names. A member's bias is the weight of its one-hot code."""
    codes = [state["member.bias"][..., 0]] if "member.bias" in state else []
    return {
        "custom.0.weight": th.cat([state["first.weight"], *codes], dim=1),
        "custom.0.bias": state["first.bias"][:, 0],
        "custom.2.weight": state["rest.linears.0.weight"],
        "custom.2.bias": state["rest.linears.0.bias"][:, 0],
    }


def pairs_of_weights(built_in, custom):
    """Each of the custom model's tensors, with the value that it has in the built-in model."""
    for kind in ("actor", "critic"):
        for ours, theirs in zip(built_in.policy.copies_of(kind), custom.policy.copies_of(kind), strict=True):
            twins = zip(ours, theirs, strict=True) if kind == "critic" else [(ours, theirs)]
            for our_networks, their_networks in twins:
                for index in range(len(AGENTS)):
                    views = their_networks.agent_state(index)
                    for name, value in as_mlp(our_networks.agent_state(index)).items():
                        yield views[name], value


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (MADDPG, {}),
        (MADDPG, {"policy_groups": "by_role", "critic_scope": "role", "max_grad_norm": 0.05}),
        (MADDPG, {"policy_groups": "shared", "other_actions": "current"}),
        (MADDPG, {"policy_groups": {"pair": ["a_0", "b_1"]}, "critic_scope": "self", "max_grad_norm": 0.05}),
        (MAPPO, {"policy_groups": "by_role", "max_grad_norm": 0.05}),
        (IDQN, {"policy_groups": "independent", "max_grad_norm": 0.05}),
    ],
)
def test_a_copy_of_the_built_in_mlp_learns_the_same(algorithm, settings):
    """SGD moves each weight by its gradient, so equal weights afterwards mean equal gradients, clipping and targets."""

    def build(**options):
        action = Discrete(3) if algorithm is IDQN else PUSH
        spaces = team(*AGENTS, observed=VECTOR, action=action)
        env = Game(spaces, observe=noise, pay=lambda game, agent: game.rng.normal(), stays={"a_1": (0, 3)})
        options |= {"net_arch": [8], "layer_norm": False, "agent_index": True, "optimizer_class": th.optim.SGD}
        family = ON if algorithm is MAPPO else OFF | {"tau": 0.5, "train_freq": 2}
        return algorithm("MlpPolicy", env, learning_rate=0.05, policy_kwargs=options, **family, **settings)

    built_in = build()
    custom = build(actor_class=Mlp) if algorithm is IDQN else build(**BOTH)
    for view, value in pairs_of_weights(built_in, custom):
        view.copy_(value)
    before = weights(custom)
    built_in.learn(18)
    custom.learn(18)
    for view, value in pairs_of_weights(built_in, custom):
        th.testing.assert_close(view, value, rtol=0, atol=1e-5)
    last_layers = [name for name in before if name.startswith("actor.") and name.endswith(".2.weight")]
    assert min((weights(custom)[name] - before[name]).abs().max() for name in last_layers) > 1e-4


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (MASAC, "MlpPolicy", BOTH | {"critic_kwargs": {"width": 3}}),
        (CounterfactualMADDPG, "EntityPolicy", BOTH | {"weight_decay": 0.1}),
        (HAPPO, "MlpLstmPolicy", BOTH | {"state_dependent_std": True}),
        (QMIX, "MlpPolicy", {"actor_class": Mlp, "actor_kwargs": {"width": 32}}),
    ],
)
def test_every_family_trains_saves_and_deploys(algorithm, policy, options, tmp_path):
    observed = Dict(own=VECTOR, food=Box(-1, 1, (2, 2)), food_exists=MultiBinary(2))
    env = game(observed, Discrete(9) if algorithm is QMIX else PUSH)
    model = shaken(algorithm(policy, env, policy_kwargs=options, **(ON if algorithm is HAPPO else OFF)))
    check_module(model, "b")
    model.save(tmp_path / "model")
    assert same_weights(load(tmp_path / "model"), model)


def test_each_group_has_a_module_that_can_be_saved_alone(tmp_path):
    options = BOTH | {"normalize_observations": False}
    model = MADDPG("MlpPolicy", game(VECTOR, PUSH), critic_scope="self", policy_kwargs=options, seed=0)
    observations = dict.fromkeys("abc", np.ones(3, np.float32))
    for network, answer in (("actor", act), ("critic", values_of)):
        before = answer(model, observations)
        assert not np.array_equal(before["a"], before["c"])
        model.save_agent(tmp_path / "agent", "a", network)
        model.load_agent(tmp_path / "agent", "c")
        after = answer(model, observations)
        np.testing.assert_array_equal(after["c"], before["a"])
        np.testing.assert_array_equal(after["b"], before["b"])


def test_a_module_is_in_training_mode_only_for_its_own_update():
    options = {"actor_class": Normed, "critic_class": Normed}
    model = MADDPG("MlpPolicy", game(VECTOR, PUSH), policy_kwargs=options, **OFF).learn(12)
    state = weights(model)
    for online in ("actor", "critic.0"):
        norm = f"{online}.stacks.0.custom.slots.0.0"
        assert state[f"{norm}.num_batches_tracked"] == model.updater.n_updates > 0
        assert th.equal(state[f"{norm}.running_mean"], state[f"{norm}.running_mean".replace(".", "_target.", 1)])
    check_module(model, "a")
    assert same_weights(model, state)


def test_log_std_init_is_added_to_a_modules_outputs():
    def log_prob(log_std_init):
        options = {"actor_class": Mlp, "state_dependent_std": True, "log_std_init": log_std_init}
        model = MAPPO("MlpPolicy", game(VECTOR, PUSH), policy_kwargs=options, **ON)
        return model.predict_with_values(dict.fromkeys("abc", np.ones(3)), deterministic=True)[2]["a"]

    assert log_prob(-2.0) - log_prob(-0.5) == pytest.approx(2 * 1.5, abs=1e-5)


def test_a_class_is_stored_by_name_and_never_imported(tmp_path):
    class Local(Mlp):
        pass

    model = MADDPG("MlpPolicy", Game(), policy_kwargs={"actor_class": Local})
    model.save(tmp_path / "model")
    with pytest.raises(CheckpointError, match="its actor_class is the class .*Local, and loading never imports code"):
        load(tmp_path / "model")
    assert same_weights(load(tmp_path / "model", custom_objects={"actor_class": Local}), model)


class Squeezed(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs)[:, 0]


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (MADDPG, {"actor_class": Mlp(1, 1)}, "actor_class must be a subclass of .*Module"),
        (MADDPG, {"actor_class": nn.Tanh}, r"actor_class Tanh must take \(n_inputs, n_outputs, \*\*actor_kwargs\)"),
        (MADDPG, {"critic_class": Squeezed}, r"of shape \[batch, 1\], but a batch of 2 gave the shape \[2\]"),
        (MADDPG, {"critic_kwargs": {"width": 3}}, "critic_kwargs are the arguments of critic_class"),
        (MADDPG, {"actor_class": Mlp, "actor_kwargs": [3]}, "actor_kwargs must be a dict"),
        (MADDPG, {"critic_class": Mlp, "late_actions": True}, "With critic_class, drop it"),
        (MAPPO, {"critic_class": Mlp, "pooled_critic": True}, "With critic_class, drop it"),
        (IDQN, {"critic_class": Mlp}, "has no argument 'critic_class'"),
    ],
)
def test_refusals(algorithm, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        algorithm("MlpPolicy", game(VECTOR, Discrete(2)), policy_kwargs=options)
