"""A simulated accelerator, so that code for GPUs runs on a machine without one.

    with Accelerator() as accelerator:
        MADDPG("MlpPolicy", env, device=accelerator.device).learn(100)
    print(accelerator.uploads, accelerator.downloads)

All tensors stay in the CPU's memory. Those that would be on the device have a mark on their storage, which their views
share. It refuses what CUDA or Apple's MPS would: mixed devices, float64, NumPy's access, and the CPU's generators. It
knows nothing of a real device's kernels, rounding or speed, and it does not move gradients back through ``to``.
"""

from contextlib import ExitStack

import torch as th
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

#: SB3 would replace "cuda" by "cpu" on a machine without CUDA.
DEVICE = th.device("mps", 0)
CPU = th.device("cpu")

#: The indices of these operators may be on the CPU.
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: These take a CPU tensor without axes as a number, as pointwise operators do. ``_foreach_add_`` does not.
TAKING_NUMBERS = {"_foreach_mul", "_foreach_mul_", "_foreach_div", "_foreach_div_", "fill_", "masked_fill_", "where"}
#: These handle memory, and compute nothing.
BOOKKEEPING = {"set_", "_has_compatible_shallow_copy_type"}


class DeviceError(BaseException):
    """A real device would refuse this. It is no ``Exception``, so that the code under test cannot swallow it."""


class Accelerator(ExitStack):
    device = DEVICE

    def __init__(self):
        super().__init__()
        #: Transfers to the device, and from it. Reading one number counts, since it waits for the device.
        self.uploads = 0
        self.downloads = 0
        #: Whether a tensor that an operator makes from nothing belongs on the device.
        self.creates_on_device = False
        self.generators = []

    def __enter__(self):
        self.enter_context(Placement(self))
        self.enter_context(Rules(self))
        return self

    def new_generator(self, device):
        """Stands in for ``th.Generator``, which cannot be made for a device that is not there."""
        assert device == DEVICE
        self.generators.append(th._C.Generator())
        return self.generators[-1]

    def owns(self, generator):
        return any(generator._cdata == own._cdata for own in self.generators)

    def count_transfer(self, to_device):
        if to_device:
            self.uploads += 1
        else:
            self.downloads += 1


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def place(tensor, on_device):
    if on_device and tensor.dtype == th.float64:
        raise DeviceError("The device has no float64.")
    tensor.untyped_storage().on_device = on_device
    return tensor


def graph_on_device(module, inputs):
    """A graph that was traced here names the CPU where one from a real device would name that."""
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", DEVICE)
    module.recompile()
    return module


def tensors_in(values):
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += tensors_in(value)
        elif isinstance(value, th.Tensor):
            tensors.append(value)
    return tensors


class Placement(TorchFunctionMode):
    """Sees Python's calls: it says where a tensor is, and puts it where it is asked to go."""

    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__get__":
            return self.read_attribute(function, args[0])
        if name == "cpu":
            return self.move(args[0], to_device=False)
        if name == "to":
            return self.convert(*args, **kwargs)
        if name in ("tensor", "as_tensor") and kwargs.get("device") is not None:
            return self.convert(function(*args, **kwargs | {"device": CPU}), kwargs["device"])
        if name == "__deepcopy__":
            return place(function(*args, **kwargs), is_on_device(args[0]))
        if name == "_parse_to":
            return function(*args, **kwargs)

        on_device = any(map(is_on_device, tensors_in([args, *kwargs.values()])))
        if on_device and name in ("numpy", "__array__"):
            raise DeviceError("NumPy cannot read a tensor on the device.")
        if on_device and name == "tolist":
            self.accelerator.count_transfer(to_device=False)
        if kwargs.get("device") is not None:
            on_device = th.device(kwargs["device"]).type == DEVICE.type
            kwargs = kwargs | {"device": CPU}

        self.accelerator.creates_on_device = on_device
        try:
            result = function(*args, **kwargs)
        finally:
            self.accelerator.creates_on_device = False
        if name == "new_tensor" or ("device" in kwargs and isinstance(result, th.Tensor)):
            place(result, on_device)
        return result

    def read_attribute(self, getter, tensor):
        attribute = getter.__self__.__name__
        if attribute == "device" and is_on_device(tensor):
            return DEVICE
        if attribute == "is_cpu":
            return not is_on_device(tensor)
        return getter(tensor)

    def convert(self, tensor, *args, **kwargs):
        """``Tensor.to``"""
        device, dtype, _, _ = th._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], th.Tensor):
            device = DEVICE if is_on_device(args[0]) else CPU
        if dtype is not None:
            tensor = tensor.to(dtype)
        return tensor if device is None else self.move(tensor, device.type == DEVICE.type)

    def move(self, tensor, to_device):
        if is_on_device(tensor) == to_device:
            return tensor
        self.accelerator.count_transfer(to_device)
        return place(tensor.clone(), to_device)


class Rules(TorchDispatchMode):
    """Sees every operator, those of the backward pass too: it checks the inputs, and marks the outputs."""

    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if name in BOOKKEEPING:
            return operator(*args, **kwargs)
        if name == "copy_":
            if is_on_device(args[0]) != is_on_device(args[1]):
                self.accelerator.count_transfer(to_device=is_on_device(args[0]))
            return operator(*args, **kwargs)

        inputs = tensors_in([args, *kwargs.values()])
        on_device = any(map(is_on_device, inputs)) if inputs else self.accelerator.creates_on_device
        if not on_device:
            return operator(*args, **kwargs)
        if kwargs.get("generator") is not None and not self.accelerator.owns(kwargs["generator"]):
            raise DeviceError(f"{operator} cannot draw on the device from a generator of the CPU.")
        for tensor in inputs:
            if not is_on_device(tensor):
                self.check_cpu_input(operator, args, tensor)
        if name in ("item", "is_nonzero", "_local_scalar_dense"):
            self.accelerator.count_transfer(to_device=False)
        result = operator(*args, **kwargs)
        for output in tensors_in([result]):
            place(output, on_device=True)
        return result

    def check_cpu_input(self, operator, args, tensor):
        name = operator.overloadpacket.__name__
        is_number = tensor.dim() == 0
        if name in INDEXING:
            is_index = any(tensor is index for index in args[1])
            if is_on_device(args[0]) and (is_index or is_number):
                self.accelerator.count_transfer(to_device=True)
                return
        is_written = name.endswith("_") and tensor is args[0]
        if is_number and not is_written and (th.Tag.pointwise in operator.tags or name in TAKING_NUMBERS):
            return
        raise DeviceError(f"{operator} got tensors from both the device and the CPU.")
