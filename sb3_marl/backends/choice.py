"""Chooses the backend of a model's updates."""

from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.backends.distributed.updates import DistributedBackend
from sb3_marl.backends.protocols import Learner
from sb3_marl.backends.updates import UpdateBackend


def choose_backend(model: Learner, ranks: Ranks) -> UpdateBackend:
    """Several models may share one set of ranks, if every rank updates them in the same order."""
    if not model.compile:
        return UpdateBackend(model.updater) if ranks.is_alone else DistributedBackend(model, ranks)
    # Importing torch's compiler takes seconds.
    from sb3_marl.backends.compiling.on_ranks import CompiledDistributedBackend
    from sb3_marl.backends.compiling.updates import CompiledBackend

    return CompiledBackend(model) if ranks.is_alone else CompiledDistributedBackend(model, ranks)
