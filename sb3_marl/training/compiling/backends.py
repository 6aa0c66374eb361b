"""From a traced graph to a fast function: Inductor's kernels, and on CUDA one replay of all of them."""

import warnings
from collections.abc import Callable, Sequence

import torch as th
import torch._inductor
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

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
    """Inductor keeps what it builds on disk, in ``TORCHINDUCTOR_CACHE_DIR``."""
    # Given real tensors, Inductor would keep only the machine code, and generate its source again in every run.
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    examples = [fake_mode.from_tensor(tensor.detach(), static_shapes=True) for tensor in inputs]
    with th.no_grad(), warnings.catch_warnings(action="ignore"):  # torch warns of its own deprecations.
        return torch._inductor.compile(module, [*examples], _OPTIONS)


class CudaGraph:
    """Launches all of a function's kernels at once. They are tied to their inputs' addresses."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._addresses: list[int] = []
        self._graph = th.cuda.CUDAGraph()
        self._outputs: Sequence[th.Tensor] = ()
        self._can_capture = True

    def __call__(self, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        addresses = [tensor.data_ptr() for tensor in inputs]
        if addresses == self._addresses:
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
            with th.cuda.graph(self._graph):
                self._outputs = self._function(*inputs)
        except RuntimeError as error:
            self._can_capture = False
            warnings.warn(f"The compiled update runs without CUDA graphs, because of: {error}", stacklevel=2)
        else:
            self._addresses = addresses
