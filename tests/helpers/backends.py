"""The insides of the backends that tests reach."""

from contextlib import contextmanager
from unittest import mock

import torch as th

from sb3_marl.backends import threads
from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.kernels import building


def n_graphs(model):
    """Those of the model's updates."""
    by_function = model.updater.backend.graphs.by_function
    return sum(len(graphs) for forms in by_function.values() for graphs in forms.values())


def forget_builds():
    """Kernels are then built as in a new process."""
    building._announce.cache_clear()
    building._fingerprint.cache_clear()


def progress_remaining(model):
    """SB3's attribute, which a user's update may read for a schedule of its own."""
    return model._current_progress_remaining


@contextmanager
def without_kernels(build=lambda module, inputs: module):
    """Building kernels takes half a minute, so a graph runs as it was traced, with torch's own operators."""
    with (
        mock.patch("sb3_marl.backends.compiling.kernels.compiled", build),
        # Only Inductor reads the shapes that this notes for each node, and they take a third of the tracing time.
        mock.patch("torch.fx.experimental.proxy_tensor.set_meta", lambda proxy, value: proxy),
    ):
        yield


class _RanksWithATwin(Ranks):
    def meet(self, topic, value=0):
        return [value, value]

    def _send(self, collective, tensor, *arguments):
        if collective is th.distributed.all_reduce:
            tensor.mul_(2)


def with_a_twin_rank():
    """``distributed=True`` then needs no second process: the other rank's messages are copies of this one's."""
    return mock.patch.object(Ranks, "of_this_process", return_value=_RanksWithATwin(0, 2))


def pretend_torch_chose(monkeypatch, n_threads):
    monkeypatch.setattr(threads, "_default_threads", n_threads)
    th.set_num_threads(n_threads)
