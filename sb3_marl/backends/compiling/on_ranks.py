"""``compile=True`` with ``distributed=True``: the messages between the ranks are operators of the graph."""

from collections.abc import Callable, Sequence

import torch as th

from sb3_marl.backends.compiling import NotCompilableError
from sb3_marl.backends.compiling.graph import Graph
from sb3_marl.backends.compiling.traced_update import TracingBackend, UpdateGraph
from sb3_marl.backends.compiling.updates import CompiledBackend
from sb3_marl.backends.distributed.ranks import Ranks
from sb3_marl.backends.distributed.updates import DistributedBackend, GroupTotals, with_ranks
from sb3_marl.backends.protocols import Learner, Trained
from sb3_marl.backends.updates import Batch
from sb3_marl.utils.declines import Declines


@th.library.custom_op("sb3_marl::all_reduce", mutates_args=())
def _all_reduce(tensor: th.Tensor, previous: th.Tensor | None, sends: bool) -> th.Tensor:
    """The sum over the ranks.

    :param previous: the result of the message before. Depending on it keeps Inductor from reordering the messages.
    :param sends: False while tracing, which a rank may have to do when the others do not.
    """
    return Ranks.of_this_process().sum(tensor) if sends else tensor.clone(memory_format=th.contiguous_format)


_all_reduce.register_fake(lambda tensor, previous, sends: tensor.new_empty(tensor.shape))


class _TracingOnRanks(TracingBackend):
    ranks: GroupTotals

    def __init__(self, model: Learner, graph: Graph) -> None:
        super().__init__(model, graph)
        self.ranks = GroupTotals(self._sum, Ranks.of_this_process().world_size, len(model.roster))
        #: Describes the messages. Ranks may run their graphs together if it is equal.
        self.signature = ""
        self._previous: th.Tensor | None = None

    def run(self, update: Callable[[Batch], None], batch: Batch) -> None:
        update(with_ranks(batch, self.ranks))

    def backward(self, trained: Trained, loss: th.Tensor) -> th.Tensor:
        super().backward(trained, loss)
        self.signature += f"{trained.name}{[p.grad is None for p in trained.parameters]}"
        parameters = [p for p in trained.parameters if p.grad is not None]
        message = th.cat([loss.detach()[None], *(p.grad.flatten() for p in parameters)])  # type: ignore[union-attr]
        mean_loss, *means = (self._sum(message) / self.ranks.world_size).split([1, *map(th.numel, parameters)])
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean.view_as(parameter).clone()
        return mean_loss[0]

    def stop_if(self, condition: th.Tensor, is_allowed: Callable[[], bool]) -> None:
        super().stop_if(self._sum(condition.float()) > 0, is_allowed)

    def agreed(self, numbers: Sequence[int]) -> list[int]:
        raise NotCompilableError("it calls self.updater.agreed. Call that before the update, as HAPPO does")

    def _sum(self, tensor: th.Tensor) -> th.Tensor:
        self.signature += str(tensor.shape)
        self._previous = total = _all_reduce(tensor, self._previous, False)
        return total.clone()  # The caller may change it in place.


class _GraphOnRanks(UpdateGraph):
    traced: _TracingOnRanks

    def build_kernels(self, state: Sequence[th.Tensor]) -> None:
        for node in self.module.graph.find_nodes(op="call_function", target=th.ops.sb3_marl.all_reduce.default):
            node.update_arg(2, True)
        self.module.recompile()
        super().build_kernels(state)

    def _new_backend(self) -> TracingBackend:
        return _TracingOnRanks(self._model, self)


class CompiledDistributedBackend(CompiledBackend, DistributedBackend):
    """Either all ranks run a graph or none does, since eager code sends other messages and rounds differently."""

    _graph_class = _GraphOnRanks

    def __init__(self, model: Learner, processes: Ranks) -> None:
        DistributedBackend.__init__(self, model, processes)
        CompiledBackend.__init__(self, model)
        if model.device.type == "cuda":
            Declines().log("Compiled updates run without CUDA graphs, because ranks send messages within them.")

    def _is_agreed(self, graph: UpdateGraph | None) -> bool:
        signature = graph.traced.signature if isinstance(graph, _GraphOnRanks) else "no graph"
        is_agreed = self._processes.all_equal("update", signature)
        if graph is not None and not is_agreed:
            self.graphs.declines.warn("The update runs uncompiled while another rank has no graph, or another one.")
        return is_agreed
