"""The default optimiser takes the steps of torch's Adam."""

import pytest
import torch as th

from sb3_marl.backends.adam import FusedAdam


@pytest.mark.parametrize("transposed_at", [None, 0, 2])
def test_it_steps_as_torchs_adam_however_a_weight_lies_in_memory(transposed_at):
    gradients = th.randn(4, 2, 3, generator=th.Generator().manual_seed(0))

    def trained(optimizer_class):
        weight = th.nn.Parameter(th.ones(2, 3))
        optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.01)
        for step, gradient in enumerate(gradients):
            if step == transposed_at:
                weight.data = weight.data.T.contiguous().T
            weight.grad = gradient.clone()
            optimizer.step()
        return weight

    th.testing.assert_close(trained(FusedAdam), trained(th.optim.Adam))
