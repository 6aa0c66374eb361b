"""The networks use the kernel where they may, and learn the same as in torch."""

import copy
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_marl import HAPPO, IDDPG, IPPO, MADDPG, MASAC, QMIX, make_vec_env
from sb3_marl.imitation import GAILRewardWrapper, behavior_cloning, record_demonstrations
from sb3_marl.kernels.conditions import SWITCH
from sb3_marl.kernels.plans import Plan
from sb3_marl.networks.layers import LayerStyle, MemberBias, StackedLayers, StackedLinear
from sb3_marl.networks.mlps import run_mlp
from tests.families import CASES, SHARED, Masked, each_base
from tests.games import Game, noise, team
from tests.helpers import weights
from tests.helpers.backends import without_kernels
from tests.helpers.networks import first_layer

MORE_CASES = [
    (MADDPG, "MlpPolicy", SHARED, {"activation_fn": nn.SiLU}),
    (MADDPG, "MlpPolicy", {}, {"late_actions": True, "activation_fn": partial(nn.LeakyReLU, 0.2)}),
    (IDDPG, "MlpPolicy", SHARED, {"agent_index": True, "activation_fn": nn.GELU}),
    (MASAC, "MlpPolicy", SHARED, {"pooled_critic": True, "layer_norm": True}),
    (IPPO, "MlpPolicy", SHARED, {"activation_fn": partial(nn.ELU, 0.5)}),
    (HAPPO, "MlpPolicy", {}, {"activation_fn": nn.Tanh}),
]


@pytest.fixture
def passes(monkeypatch):
    """Counts the kernel's forward and backward passes."""
    counts = Counter()
    for name, run in {"forward": Plan.forward, "backward": Plan.backward}.items():

        def counted(*arguments, name=name, run=run):
            counts[name] += 1
            run(*arguments)

        monkeypatch.setattr(Plan, name, counted)
    return counts


def mlp(activation_fn=nn.ReLU):
    return [
        StackedLinear(2, 3, 4, hidden=True),
        MemberBias(2, 2, 4, 3),
        StackedLayers(2, [4, 2], LayerStyle(activation_fn)),
    ]


def in_torch(layers, inputs):
    first, member, rest = layers
    return rest(member(first(inputs), 3))


def in_both_ways(train, monkeypatch, passes):
    """What ``train`` gives with the kernel and without it."""
    with_kernel = train()
    assert passes["forward"]
    assert passes["backward"]
    passes.clear()
    monkeypatch.setenv(SWITCH, "0")
    without = train()
    assert not passes
    return with_kernel, without


@pytest.mark.parametrize(
    ("algorithm", "policy", "settings", "policy_kwargs"),
    [case for case in CASES + MORE_CASES if "Entity" not in case[1] and "batch_norm" not in case[3]],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_family_learns_what_it_learns_in_torch(
    make_model, algorithm, policy, settings, policy_kwargs, monkeypatch, passes
):
    # Adam would blow a gradient that is only rounding up to a full step.
    policy_kwargs = policy_kwargs | {"optimizer_class": th.optim.SGD}

    def train():
        env = Masked(algorithm, policy)
        return weights(make_model(env, policy, policy_kwargs, learning_rate=0.02, **settings).learn(18))

    th.testing.assert_close(*in_both_ways(train, monkeypatch, passes), rtol=1e-3, atol=2e-5)


def test_cloning_and_gail_learn_what_they_learn_in_torch(make_model, monkeypatch, passes):
    def game():
        return make_vec_env(lambda: Game(team("a", "b"), length=4, observe=noise), seed=0)

    demonstrations = record_demonstrations("random", game(), 4, seed=0)

    def train():
        th.manual_seed(0)
        env = GAILRewardWrapper(game(), demonstrations, batch_size=8)
        model = make_model(env, policy_kwargs={"optimizer_class": th.optim.SGD})
        behavior_cloning(model, demonstrations, gradient_steps=3)
        n_of_cloning = passes["backward"]
        model.learn(40)
        return weights(model), n_of_cloning

    (ours, n_of_cloning), (torchs, _) = in_both_ways(train, monkeypatch, passes)
    assert n_of_cloning >= 3
    th.testing.assert_close(ours, torchs, rtol=1e-2, atol=1e-3)


def test_a_mixer_of_an_earlier_release_goes_without_its_norm(monkeypatch):
    model = QMIX("MlpPolicy", make_vec_env("batched/simple_spread"), device="cpu")
    (hypernetwork,) = model.policy.mixer.hypernetworks
    arguments = th.randn(3, 5), th.randn(57, 5)
    with_norm = hypernetwork(*arguments)
    hypernetwork.has_layer_norm.fill_(False)
    without_norm = hypernetwork(*arguments)
    monkeypatch.setenv(SWITCH, "0")
    th.testing.assert_close(without_norm, hypernetwork(*arguments))
    assert not th.allclose(with_norm, without_norm, atol=0.01)


@each_base
def test_a_compiled_update_calls_the_kernel(make_model, passes):
    with without_kernels():
        model = make_model(Game(team("a", "b"), observe=noise), compile=True, batch_size=6).learn(18)
        passes.clear()
        model.learn(6, reset_num_timesteps=False)
    (forms,) = model.updater.backend.graphs.by_function.values()
    assert all("sb3_marl.mlp_backward" in graph.module.code for graphs in forms.values() for graph in graphs)
    assert passes["backward"]


@each_base
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_reaches_the_nan_guard(make_model, value):
    model = make_model(Game(team("a", "b"), observe=noise)).learn(12)
    layer = first_layer(model.policy.critic[0])
    before = layer.bias.data.clone()
    layer.bias.data[0, 0] = value
    with pytest.raises(FloatingPointError, match="NaN or infinite"), np.errstate(all="ignore"):
        model.learn(12, reset_num_timesteps=False)
    layer.bias.data = before
    assert all(parameter.isfinite().all() for parameter in model.policy.parameters())


def test_an_empty_batch_gives_empty_outputs_and_gradients_of_zero():
    first, _, rest = mlp()
    outputs = run_mlp([first, rest], th.zeros(2, 3, 0))
    outputs.sum().backward()
    assert outputs.shape == (2, 2, 0)
    assert not first.weight.grad.any()


@pytest.mark.parametrize(
    "activation_fn", [nn.Mish, partial(nn.GELU, "tanh"), type("Shifted", (nn.ReLU,), {"forward": lambda _, x: x + 1})]
)
def test_an_activation_that_the_kernel_lacks_runs_in_torch(activation_fn, passes):
    layers = mlp(activation_fn)
    inputs = th.randn(2, 3, 6)
    assert th.equal(run_mlp(layers, inputs, 3), in_torch(layers, inputs))
    assert not passes


@pytest.mark.parametrize(
    "register", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"]
)
@pytest.mark.parametrize("name", ["0", "1", "2", "2.activation", "2.linears.0"])
def test_a_hook_on_any_layer_is_called(name, register, passes):
    layers = mlp()
    inputs = th.randn(2, 3, 6, requires_grad=True)
    calls = []
    with getattr(nn.ModuleList(layers).get_submodule(name), register)(lambda *_: calls.append(1)):
        run_mlp(layers, inputs, 3).sum().backward()
    assert (calls, passes) == ([1], {})
    run_mlp(layers, inputs, 3).sum().backward()
    assert passes == {"forward": 1, "backward": 1}


def test_torchs_own_tools_see_torchs_operators(passes):
    layers = mlp(nn.Tanh)
    inputs = th.randn(2, 3, 6)
    network = partial(run_mlp, layers, batch_size=3)
    expected = in_torch(layers, inputs)
    th.testing.assert_close(th.vmap(network)(inputs[None])[0], expected)
    with th.autograd.forward_ad.dual_level():
        assert th.autograd.forward_ad.unpack_dual(
            network(th.autograd.forward_ad.make_dual(inputs, inputs))
        ).tangent.any()
    with th.autocast("cpu"):
        assert network(inputs).dtype == th.bfloat16
    assert run_mlp([copy.deepcopy(layer).double() for layer in layers], inputs.double(), 3).dtype == th.float64
    assert not passes


def test_the_switch_takes_only_0_and_1(make_model, monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(ValueError, match=f"{SWITCH} is 'off'. Set it to 0 or 1"):
        make_model(Game(team("a"))).learn(12)


def test_large_work_goes_to_torch_if_that_has_many_threads(monkeypatch, passes):
    layer = StackedLinear(1, 200, 200, hidden=False)
    monkeypatch.setattr(th, "get_num_threads", lambda: 8)
    run_mlp([layer], th.zeros(1, 200, 1000))
    assert not passes
    run_mlp([layer], th.zeros(1, 200, 10))
    assert passes


def test_an_actor_module_compiles_and_exports_as_one_graph(make_model):
    actor = make_model(Game(team("a"))).actor_module("a")
    inputs = th.randn(2, 1)
    with th.no_grad():
        expected = actor(inputs)
        th.testing.assert_close(th.compile(actor, backend="eager", fullgraph=True)(inputs), expected)
        th.testing.assert_close(th.export.export(actor, (inputs,), strict=True).module()(inputs), expected)


def test_an_activation_that_is_replaced_takes_effect():
    first, member, rest = layers = mlp(nn.Tanh)
    inputs = th.randn(2, 3, 6)
    run_mlp(layers, inputs, 3)
    rest.activation = nn.SiLU()
    expected = rest.linears[0](nn.functional.silu(member(first(inputs), 3)))
    th.testing.assert_close(run_mlp(layers, inputs, 3), expected)


def test_a_mixer_without_a_bias_is_left_to_torch(passes):
    model = QMIX("MlpPolicy", make_vec_env("batched/simple_spread"), device="cpu")
    (hypernetwork,) = model.policy.mixer.hypernetworks
    hypernetwork.layers[0].bias = None
    assert hypernetwork(th.randn(3, 5), th.randn(57, 5)).shape == (5,)
    assert not passes


def test_numbas_own_switch_turns_the_kernel_off(monkeypatch, passes):
    monkeypatch.setattr("numba.core.config.DISABLE_JIT", True)
    run_mlp(mlp(), th.randn(2, 3, 6), 3)
    assert not passes
