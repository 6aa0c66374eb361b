"""The kernel as an operator, against values from paper and against torch's operators in float64."""

import math

import pytest
import torch as th
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sb3_marl.kernels.chains import (
    ACTIVATIONS,
    ADD,
    ADD_PRODUCT,
    ELU,
    LAYER_NORM,
    LEAKY_RELU,
    LINEAR,
    RELU,
    TANH,
    Chain,
    run_in_torch,
)
from sb3_marl.kernels.operator import gradients_of, run_chain
from sb3_marl.kernels.plans import TILE_WIDTH, plan_for

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
WIDTHS = st.sampled_from([1, 2, 3, 4, 5, 7, 11, 17, 64])
BATCH_SIZES = st.sampled_from([1, 2, 7, 16, 31, 33, TILE_WIDTH, TILE_WIDTH + 1, 2 * TILE_WIDTH + 5])


@st.composite
def chains(draw):
    """A chain with its tensors, in all manner of layouts. At least one of them wants a gradient."""
    generator = th.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def tensor(*shape, scale=1.0):
        layout = draw(st.sampled_from(["dense", "transposed", "sliced"]))
        if layout == "transposed":
            values = (scale * th.randn(shape[::-1], generator=generator)).permute(*reversed(range(len(shape))))
        elif layout == "sliced":
            values = (scale * th.randn(*shape[:-1], 2 * shape[-1] + 1, generator=generator))[..., 1::2]
        else:
            values = scale * th.randn(shape, generator=generator)
        return values.requires_grad_(draw(st.booleans()))

    n_slots, n_members, batch_size = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(BATCH_SIZES)
    width = draw(WIDTHS)
    slots = draw(st.sampled_from([(n_slots,), ()]))
    tensors = [tensor(*slots, width, draw(st.sampled_from([batch_size, n_members * batch_size])))]
    kinds = []
    activation = draw(st.sampled_from(ACTIVATIONS))
    n_layers = draw(st.integers(1, 3))
    for depth in range(n_layers):
        if depth or draw(st.booleans()):
            n_inputs, width = width, draw(WIDTHS)
            kinds.append(LINEAR)
            tensors += tensor(n_slots, width, n_inputs, scale=n_inputs**-0.5), tensor(n_slots, width, 1)
        if draw(st.booleans()):
            kinds.append(ADD)
            tensors.append(tensor(n_slots, width, *(draw(st.sampled_from([1, n])) for n in (n_members, batch_size))))
        if draw(st.booleans()):
            n_inputs = draw(WIDTHS)
            kinds.append(ADD_PRODUCT)
            tensors += tensor(n_slots, width, n_inputs, scale=0.3), tensor(n_slots, n_inputs, n_members * batch_size)
        # Over very few features, LayerNorm magnifies rounding a hundredfold.
        if width > 4 and draw(st.booleans()):
            kinds.append(LAYER_NORM)
            tensors += tensor(n_slots, width, 1), tensor(n_slots, width, 1)
        if depth < n_layers - 1 or draw(st.booleans()):
            kinds.append(activation)
    draw(st.sampled_from(tensors)).requires_grad_()
    return Chain(tuple(kinds), 0.3, n_slots, n_members, batch_size), tensors


def outputs_and_gradients(run, chain, tensors):
    outputs = run(chain, tensors)
    top = th.randn(outputs.shape[::-1], generator=th.Generator().manual_seed(0)).permute(2, 1, 0).to(outputs.dtype)
    return [outputs, *th.autograd.grad(outputs, [tensor for tensor in tensors if tensor.requires_grad], top)]


def one_layer(weight, bias, *after):
    """A chain for one slot and two samples, with its weights."""
    return Chain((LINEAR, *after), 0.5, 1, 1, 2), [th.tensor([weight]), th.tensor([bias])[..., None]]


def test_two_layers_give_the_values_from_paper():
    inputs = th.tensor([[[1.0, 2.0], [-1.0, 3.0]]], requires_grad=True)
    first = th.tensor([[[1.0, 2.0], [3.0, -1.0]]], requires_grad=True)
    first_bias = th.tensor([[[0.0], [1.0]]], requires_grad=True)
    last = th.tensor([[[2.0, -1.0]]], requires_grad=True)
    last_bias = th.tensor([[[0.5]]], requires_grad=True)
    tensors = [inputs, first, first_bias, last, last_bias]
    outputs = run_chain(Chain((LINEAR, RELU, LINEAR), 0.0, 1, 1, 2), tensors)
    # The hidden units are (-1, 5) and (8, 4) before ReLU, so the first unit passes nothing on for the first sample.
    assert outputs.tolist() == [[[-4.5, 12.5]]]
    gradients = th.autograd.grad(outputs, tensors, th.tensor([[[1.0, 10.0]]]))
    assert [gradient[0].tolist() for gradient in gradients] == [
        [[-3, -10], [1, 50]],
        [[40, 60], [-21, -29]],
        [[20], [-11]],
        [[80, 45]],
        [[11]],
    ]


@seeded
@given(chains())
def test_outputs_and_gradients_are_torchs(case):
    chain, tensors = case
    ours = outputs_and_gradients(run_chain, chain, tensors)
    exact = outputs_and_gradients(run_in_torch, chain, [tensor.double() for tensor in tensors])
    for result, expected in zip(ours, exact, strict=True):
        th.testing.assert_close(result.double(), expected, rtol=0, atol=2e-4 * (1 + expected.abs().max().item()))
    with th.no_grad():
        assert th.equal(run_chain(chain, tensors), ours[0])


@settings(seeded, max_examples=60)
@given(chains())
def test_nothing_is_written_beyond_the_results(case):
    chain, tensors = case
    plan = plan_for(chain, tensors)
    sizes = [math.prod(plan.output_shape), plan.kept_size, *(tensor.numel() for tensor in tensors)]
    margin = 512
    outputs, kept, *gradients = rooms = [th.full((size + 2 * margin,), 7.0) for size in sizes]
    addresses = [tensor.data_ptr() for tensor in tensors]
    before = [tensor.detach().clone() for tensor in tensors]
    plan.forward(addresses, outputs[margin:].data_ptr(), kept[margin:].data_ptr())
    plan.backward(addresses, kept[margin:].data_ptr(), [room[margin:].data_ptr() for room in (*gradients, outputs)])
    assert all((room[:margin] == 7).all() and (room[-margin:] == 7).all() for room in rooms)
    assert all(map(th.equal, tensors, before))


@seeded
@given(chains(), st.sampled_from([math.nan, math.inf, -math.inf]), st.data())
def test_what_is_not_finite_in_torch_is_not_finite_here(case, value, data):
    chain, tensors = case
    spoiled = data.draw(st.sampled_from(tensors)).detach()
    spoiled[tuple(data.draw(st.integers(0, size - 1)) for size in spoiled.shape)] = value
    ours, torchs = (outputs_and_gradients(run, chain, tensors) for run in (run_chain, run_in_torch))
    assert not ours[0][~torchs[0].isfinite()].isfinite().any()
    # This is what the NaN guard asks.
    assert not all(result.isfinite().all() for result in ours) or all(result.isfinite().all() for result in torchs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_torchs_over_the_whole_range(activation):
    sizes = th.cat([th.logspace(-30, 30, 61), th.linspace(0, 100, 2001)])
    inputs = th.cat([sizes, -sizes])[None, None].requires_grad_()
    chain = Chain((activation,), 0.5, 1, 1, inputs.shape[2])
    ours = outputs_and_gradients(run_chain, chain, [inputs])
    exact = outputs_and_gradients(run_in_torch, chain, [inputs.double()])
    th.testing.assert_close(ours[0].double(), exact[0], rtol=1e-6, atol=5e-7)
    th.testing.assert_close(ours[1].double(), exact[1], rtol=1e-6, atol=3e-6)


def test_a_samples_result_does_not_depend_on_its_batch():
    weights = [th.randn(1, 9, 5), th.randn(1, 9, 1), th.randn(1, 9, 1), th.randn(1, 9, 1)]
    inputs = th.randn(1, 5, 500)
    together = run_chain(Chain((LINEAR, LAYER_NORM, TANH), 0.0, 1, 1, 500), [inputs, *weights])
    alone = run_chain(Chain((LINEAR, LAYER_NORM, TANH), 0.0, 1, 1, 1), [inputs[..., 333:334], *weights])
    assert th.equal(alone, together[..., 333:334])


@pytest.mark.parametrize(
    ("place", "tensor"),
    [
        (0, th.ones(1, 3, 2)),
        (0, th.ones(2, 2, 2)),
        (0, th.ones(1, 2, 3)),
        (0, th.ones(1, 2, 0)),
        (0, th.ones(2)),
        (0, th.ones(1, 2, 2, dtype=th.float64)),
        (0, th.ones(1, 2, 2, device="meta")),
        (1, th.ones(1, 1, 3)),
        (1, th.ones(1, 2)),
        (1, th.ones(1, 1, 2, dtype=th.float16)),
        (2, th.ones(1, 2, 1)),
        (2, th.ones(1, 1, 2)),
    ],
)
def test_tensors_that_do_not_fit_are_left_to_torch(place, tensor):
    chain, weights = one_layer([[1.0, 2.0]], [0.0])
    tensors = [th.ones(1, 2, 2), *weights]
    assert run_chain(chain, tensors).tolist() == [[[3, 3]]]
    tensors[place] = tensor
    assert run_chain(chain, tensors) is None


@pytest.mark.parametrize("activation", [TANH, ELU])
def test_gradients_can_be_differentiated_again(activation):
    chain, (weight, bias) = one_layer([[1.0, -2.0]], [0.3], activation)
    inputs = th.randn(1, 2, 2, requires_grad=True)
    penalties = []
    for run in (run_chain, run_in_torch):
        outputs = run(chain, [inputs, weight.requires_grad_(), bias])
        (slopes,) = th.autograd.grad(outputs.sum(), inputs, create_graph=True)
        penalties.append(th.autograd.grad(slopes.square().sum() + outputs.sum(), weight))
    th.testing.assert_close(*penalties)


def test_a_vectorised_jacobian_is_torchs():
    chain, weights = one_layer([[1.0, -2.0]], [0.3], LEAKY_RELU)
    inputs = th.tensor([[[1.0, 0.0], [0.0, 1.0]]])
    jacobian = th.autograd.functional.jacobian(lambda x: run_chain(chain, [x, *weights]), inputs, vectorize=True)
    assert jacobian.reshape(2, 4).tolist() == [[1, 0, -2, 0], [0, 0.5, 0, -1]]


def test_a_kept_graph_keeps_its_activations_while_other_passes_run():
    chain, (weight, bias) = one_layer([[1.0, 1.0]], [0.0], RELU)
    outputs = run_chain(chain, [th.ones(1, 2, 2), weight.requires_grad_(), bias]).sum()
    for _ in range(2):
        assert th.autograd.grad(outputs, weight, retain_graph=True)[0].tolist() == [[[2, 2]]]
        run_chain(chain, [-th.ones(1, 2, 2), weight, bias]).sum().backward()


def test_a_weight_that_changes_before_the_backward_pass_is_treated_as_torch_treats_it():
    chain, (weight, bias) = one_layer([[1.0, 1.0]], [0.0])
    inputs = th.ones(1, 2, 2, requires_grad=True)
    outputs = run_chain(chain, [inputs, weight, bias])
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()
    outputs = run_chain(chain, [inputs, weight, bias])
    weight.data = th.zeros(1, 1, 1)
    with pytest.raises(RuntimeError, match="size|shape"):
        outputs.sum().backward()


def test_only_the_gradients_that_are_asked_for_are_computed(monkeypatch):
    chain, weights = one_layer([[1.0, 2.0]], [0.0])
    inputs, weight, bias = (th.nn.Parameter(tensor) for tensor in (th.ones(1, 2, 2), *weights))
    plan = plan_for(chain, [2 * inputs, weight, bias])
    asked = []
    backward = plan.backward
    monkeypatch.setattr(plan, "backward", lambda *given: asked.append([*map(bool, given[2])]) or backward(*given))
    (gradient,) = gradients_of(run_chain(chain, [2 * inputs, weight, bias]).sum(), [inputs])
    assert gradient.tolist() == [[[2, 2], [4, 4]]]
    assert asked == [[True, False, False, True]]
