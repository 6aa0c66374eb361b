"""A user's ordinary torch modules, in the place of a stack's MLP."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_marl.utils.validation import check_subclass


class ModuleSpec(NamedTuple):
    """A class that is built as ``cls(n_inputs, n_outputs, **kwargs)``, and maps a batch of vectors to another."""

    #: ``"actor"`` or ``"critic"``
    kind: str
    cls: type[nn.Module]
    kwargs: Mapping[str, Any]

    def build(self, n_inputs: int, n_outputs: int) -> nn.Module:
        """A new module, which has passed a trial on a batch of zeros."""
        name = f"{self.kind}_class {self.cls.__name__}"
        try:
            # A module among the arguments would otherwise be shared by all groups.
            module = self.cls(n_inputs, n_outputs, **copy.deepcopy(dict(self.kwargs)))
        except TypeError as error:
            raise TypeError(
                f"{name} must take (n_inputs, n_outputs, **{self.kind}_kwargs), but building it failed: {error}"
            ) from error
        with th.no_grad():
            outputs = module.eval()(th.zeros(2, n_inputs))
        if not (isinstance(outputs, th.Tensor) and outputs.shape == (2, n_outputs)):
            found = f"the shape {list(outputs.shape)}" if isinstance(outputs, th.Tensor) else type(outputs).__name__
            raise ValueError(
                f"{name} must return one tensor of shape [batch, {n_outputs}], but a batch of 2 gave {found}."
            )
        return module


def module_spec(kind: str, cls: type[nn.Module] | None, kwargs: Mapping[str, Any] | None) -> ModuleSpec | None:
    """Check the policy's options ``<kind>_class`` and ``<kind>_kwargs``. None stands for the built-in MLP."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ValueError(f"{kind}_kwargs must be a dict, not {kwargs!r}.")
    if cls is None:
        if kwargs:
            raise ValueError(f"{kind}_kwargs are the arguments of {kind}_class. Pass that too, or leave them out.")
        return None
    check_subclass(f"{kind}_class", cls, nn.Module)
    return ModuleSpec(kind, cls, kwargs or {})


class CustomModules(nn.Module):
    """One module per slot. They run one after another, each with the batch first.

    :param n_members: with a number, each input ends with a one-hot code of the member that it belongs to.
    """

    #: ``[members, code]``
    member_codes: th.Tensor | None

    def __init__(self, spec: ModuleSpec, n_slots: int, n_inputs: int, n_outputs: int, n_members: int | None) -> None:
        super().__init__()
        self.slots = nn.ModuleList(spec.build(n_inputs + (n_members or 0), n_outputs) for _ in range(n_slots))
        self.register_buffer("member_codes", th.eye(n_members) if n_members else None, persistent=False)

    def forward(self, inputs: th.Tensor, training: bool, members: th.Tensor | None = None) -> th.Tensor:
        """From ``[slots, inputs, members * batch]`` to ``[slots, outputs, members * batch]``.

        :param members: as ``MemberBias`` takes them.
        """
        codes = self.member_codes
        if codes is not None and members is not None:
            codes = codes[members[:, 0]]
        elif codes is not None:
            batch_size = inputs.shape[2] // len(codes)
            codes = codes[:, None].expand(-1, batch_size, -1).flatten(0, 1).expand(len(self.slots), -1, -1)
        outputs = []
        for slot, module in enumerate(self.slots):
            # The module gets a contiguous copy, which it may view in any shape, or overwrite.
            rows = th.cat([inputs[slot].T] if codes is None else [inputs[slot].T, codes[slot]], dim=1)
            outputs.append(module.train(training)(rows).T)
        return th.stack(outputs)
