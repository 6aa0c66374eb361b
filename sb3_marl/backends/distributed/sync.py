"""Keeps the ranks of a distributed run one model, whatever a script does on some of them only.

Equal gradients only keep weights equal if the weights, the optimisers and the settings were equal before. So this is
checked before every round of updates. Weights and optimisers are taken from rank 0, and unequal settings are refused.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_marl.backends.distributed.files import from_message, to_message
from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.backends.protocols import Learner

#: The settings that may differ from rank to rank.
_OWN_SETTINGS = ("seed", "device", "verbose", "tensorboard_log")
#: An optimiser's options that change its step. The others only choose a kernel.
_STEP_OPTIONS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha", "amsgrad")


def step_options(model: Learner) -> dict[str, object]:
    """The optimisers' learning rates and other options, for ``must_be_equal``."""
    return {
        f"values of {option} in the optimiser {name!r}": [group[option] for group in optimizer.param_groups]
        for name, optimizer in model.updater.optimizers.items()
        for option in _STEP_OPTIONS
        if option in optimizer.defaults
    }


def synchronize(model: Learner, ranks: Ranks, topic: str, must_be_equal: Mapping[str, object]) -> None:
    """If the ranks' models are equal, this takes one message."""
    tensors = _shared_tensors(model.policy)
    networks = [(tensor.shape, tensor.requires_grad) for tensor in tensors]
    # Unlike algorithms have unlike settings, so they are compared first.
    values = {
        "algorithms": model.algorithm_name,
        "agents": model.roster.agents,
        "networks, or frozen weights": networks,
        **_plain_settings(model),
        **must_be_equal,
    }
    texts = {subject: repr(value) for subject, value in values.items()}
    if ranks.all_equal(topic, repr([texts, checksum(tensors), _progress(model)])):
        return
    if not ranks.all_equal(topic, repr(texts)):
        subject = next(subject for subject, text in texts.items() if not ranks.all_equal(topic, text))
        raise ValueError(
            f"The ranks have different {subject}. Run the same script, with the same values, on each. "
            "A callback that changes the model must go to every rank, and make the same change there."
        )
    ranks.copy_from_first(tensors)
    _copy_optimizers(ranks, topic, model)


def _plain_settings(model: Learner) -> dict[str, object]:
    """Numbers and strings. The text of another object may hold its address."""
    values = {name: getattr(model, name) for name in model.SETTINGS if name not in _OWN_SETTINGS}
    return {
        f"values of {name}": value if isinstance(value, int | float | str | tuple | np.number) else None
        for name, value in values.items()
    }


def _shared_tensors(policy: nn.Module) -> list[th.Tensor]:
    """All parameters and buffers. The normalisers' sums, to which each rank adds its own steps, are neither."""
    # One walk over the layers. torch's ``parameters`` and ``buffers`` would each take their own, which is slow.
    tables = (table for layer in policy.modules() for table in (layer._parameters, layer._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def checksum(tensors: list[th.Tensor]) -> int:
    device = tensors[0].device
    contents = [tensor.detach().flatten().contiguous().view(th.uint8).to(device) for tensor in tensors]
    return zlib.crc32(th.cat(contents).cpu().numpy().data)


def _progress(model: Learner) -> list[object]:
    """The updater's counters, and a checksum of each optimiser's state for its first and last weights.

    Those tell an optimiser that was reset or loaded. Any other difference shows in the weights, one round later.
    """
    progress: list[object] = [model.updater.state_dict()]
    for optimizer in model.updater.optimizers.values():
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states = [optimizer.state.get(parameter, {}) for parameter in parameters[:1] + parameters[-1:]]
        tensors = [state[key] for state in states for key in sorted(state) if isinstance(state[key], th.Tensor)]
        progress.append(checksum(tensors) if tensors else None)
    return progress


def _copy_optimizers(ranks: Ranks, topic: str, model: Learner) -> None:
    """Give every rank the state of rank 0's optimisers, and its updater's counters."""
    optimizers = model.updater.optimizers
    message = b""
    if ranks.rank == 0:
        states = {name: _converted(optimizer.state_dict()["state"]) for name, optimizer in optimizers.items()}
        message = to_message({"optimizers": states, "updater": model.updater.state_dict()})
    message = ranks.bytes_of_first(topic, message)
    if ranks.rank:
        first = from_message(message)
        model.updater.load_state_dict(first["updater"])
        for name, optimizer in optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": _converted(first["optimizers"][name])})


def _converted(value: Any) -> Any:
    """An optimiser's state with arrays for its tensors, or with tensors for its arrays."""
    if isinstance(value, dict):
        return {key: _converted(part) for key, part in value.items()}
    if isinstance(value, th.Tensor):
        return value.cpu().numpy()
    return th.tensor(value) if isinstance(value, np.ndarray) else value
