"""From a traced graph to a fast function: Inductor's kernels, and on CUDA one replay of all of them."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch as th
import torch._inductor
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from sb3_marl.backends.compiling.cache import may_precompile_headers, private_cache
from sb3_marl.utils.declines import Declines

_declines = Declines()
Function = Callable[..., Sequence[th.Tensor]]

_OPTIONS = {
    # An update's inputs always have the same shapes, and checking them would cost a tenth of a small update.
    "size_asserts": False,
    # Dropout draws as it does uncompiled.
    "fallback_random": True,
    "compile_threads": 1,
    # A multiplication and an addition become one instruction.
    "cpp.enable_floating_point_contract_flag": "fast",
}


def compiled(module: fx.GraphModule, inputs: Sequence[th.Tensor]) -> Function:
    """Inductor keeps what it builds on disk, for later runs."""
    # Given real tensors, Inductor would keep only the machine code, and generate its source again in every run.
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    examples = [fake_mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in inputs]
    options = _OPTIONS
    if not may_precompile_headers():
        _declines.log("Kernels are built without precompiled headers, because torch's own cache is not private.")
        options = _OPTIONS | {"cpp_cache_precompile_headers": False}
    with private_cache(), th.no_grad(), _leaving_the_process_alone():
        return torch._inductor.compile(module, [*examples], options)


@contextmanager
def _leaving_the_process_alone() -> Iterator[None]:
    """Inductor raises Python's recursion limit for good, and warns of torch's own deprecations."""
    limit = sys.getrecursionlimit()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        sys.setrecursionlimit(limit)


class CudaGraph:
    """Launches all of a function's kernels at once. They are tied to their inputs' addresses."""

    def __init__(self, function: Function, device: th.device) -> None:
        self._function = function
        self._device = device
        self._addresses: list[int] = []
        self._graph: th.cuda.CUDAGraph | None = None
        self._outputs: Sequence[th.Tensor] = ()
        self._can_capture = True

    def __call__(self, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        # Capturing and replaying use the current device, which is 0 unless the user has chosen another.
        with th.cuda.device(self._device):
            return self._run(inputs)

    def _run(self, inputs: Sequence[th.Tensor]) -> Sequence[th.Tensor]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if self._graph is not None and addresses == self._addresses:
            self._graph.replay()
            return [output.clone() for output in self._outputs]

        # An ordinary call does this update, and loads the kernels. Capturing then runs nothing.
        outputs = self._function(*inputs)
        if self._can_capture:
            self._capture(inputs, addresses)
        return outputs

    def _capture(self, inputs: Sequence[th.Tensor], addresses: list[int]) -> None:
        self._addresses = []
        self._graph = th.cuda.CUDAGraph()
        try:
            # torch's default stream for captures is one for all devices, on whichever captured first.
            with th.cuda.graph(self._graph, stream=th.cuda.Stream(self._device)):
                self._outputs = self._function(*inputs)
        except RuntimeError as error:
            self._can_capture = False
            _declines.warn(f"The compiled update runs without CUDA graphs, because of: {error}")
        else:
            self._addresses = addresses
