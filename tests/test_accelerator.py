"""The simulated accelerator refuses what a real one would, and no more."""

import copy

import numpy as np
import pytest
import torch as th

from tests.accelerator import CPU, DEVICE, Accelerator, DeviceError


def add_cpu_gradient(tensor):
    class Leaky(th.autograd.Function):
        @staticmethod
        def forward(context, values):
            context.on_cpu = th.from_numpy(np.ones(3, np.float32))
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient + context.on_cpu

    Leaky.apply(tensor.requires_grad_()).sum().backward()


#: Each takes three ones on the device.
REFUSED = {
    "a sum": (lambda ones: ones + th.ones(3), "both"),
    "a sum with a view": (lambda ones: (2 * ones)[1:] + th.ones(2), "both"),
    "a sum with a deep copy": (lambda ones: copy.deepcopy(ones) + th.ones(3), "both"),
    "a sum in the backward pass": (add_cpu_gradient, "both"),
    "a stack with a number": (lambda ones: th.stack([ones[0], th.tensor(1.0)]), "both"),
    "writing into a number": (lambda ones: th.tensor(1.0).add_(ones[0]), "both"),
    "a number for _foreach_add_": (lambda ones: th._foreach_add_([ones], th.tensor(1.0), alpha=1.0), "both"),
    "indexing the CPU from the device": (lambda ones: th.ones(3)[ones.long()], "both"),
    "index_select by the CPU": (lambda ones: ones.index_select(0, th.tensor([0])), "both"),
    "values from the CPU": (lambda ones: ones.index_put_((th.tensor([0, 1]),), th.ones(2)), "both"),
    "a layer that was left behind": (lambda ones: th.nn.Linear(3, 1)(ones), "both"),
    "a cast to float64": (lambda ones: ones.double(), "float64"),
    "float64 from NumPy": (lambda ones: th.as_tensor(np.ones(3), device=DEVICE), "float64"),
    "a module in float64": (lambda ones: th.nn.Linear(3, 1).double().to(DEVICE), "float64"),
    "numpy()": (lambda ones: ones.numpy(), "NumPy"),
    "np.asarray": (np.asarray, "NumPy"),
    "a generator for a new tensor": (lambda ones: th.rand(3, generator=th.Generator(), device=DEVICE), "generator"),
    "a generator in place": (lambda ones: ones.normal_(generator=th.Generator()), "generator"),
}


@pytest.mark.parametrize("mistake", REFUSED)
def test_it_refuses(mistake):
    make_mistake, message = REFUSED[mistake]
    with Accelerator(), pytest.raises(DeviceError, match=message):
        make_mistake(th.ones(3, device=DEVICE))


def test_it_allows_numbers_indices_and_copies_from_the_cpu():
    with Accelerator():
        values = th.zeros(3, device=DEVICE).copy_(th.arange(3.0))
        result = (values * th.tensor(2.0))[th.tensor([2, 1])]
        assert result.device == DEVICE
        assert result.cpu().device == CPU
        assert result.cpu().numpy().tolist() == [4, 2]


def test_it_counts_transfers():
    with Accelerator() as accelerator:
        layer = th.nn.Linear(3, 1).to(DEVICE)
        output = layer(th.as_tensor(np.ones(3, np.float32), device=DEVICE)).to(DEVICE)
        assert (accelerator.uploads, accelerator.downloads) == (3, 0)
        output.item()
        output.tolist()
        output.cpu().cpu()
        assert (accelerator.uploads, accelerator.downloads) == (3, 3)
