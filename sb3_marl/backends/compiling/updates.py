"""The backend of ``compile=True``: it finds an update's graph, feeds it, and reports its results to the updater."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch as th

from sb3_marl.backends.compiling import NotCompilableError, adam
from sb3_marl.backends.compiling.batches import batch_sizes, general_form
from sb3_marl.backends.compiling.graph import layouts_of
from sb3_marl.backends.compiling.graphs import MOST_CHANGES, Graphs
from sb3_marl.backends.compiling.reads import is_library
from sb3_marl.backends.compiling.traced_update import UpdateGraph
from sb3_marl.backends.protocols import Learner, Trained
from sb3_marl.backends.updates import Batch, UpdateBackend


class CompiledBackend(UpdateBackend):
    """An update that has no graph runs as the base class runs it."""

    compiles = True
    _graph_class = UpdateGraph

    def __init__(self, model: Learner) -> None:
        UpdateBackend.__init__(self, model.updater)
        self._model = model
        self._functions: set[Hashable] = set()
        #: The tensors of the policy and its optimisers, and their form, for as long as no user's code can have run.
        self._checked_state: tuple[list[th.Tensor], Hashable] | None = None
        #: The steps, results and loss sizes of the updates that a device may still be working on.
        self._unread: list[tuple[list[Trained], th.Tensor, Sequence[th.Tensor]]] = []

    def __getstate__(self) -> dict[str, Any]:
        """A model's copy builds its own graphs."""
        return {name: value for name, value in vars(self).items() if name not in ("graphs", "_places")}

    @cached_property
    def graphs(self) -> Graphs:
        return Graphs(self._model)

    def synchronize(self, must_be_equal: Mapping[str, object]) -> None:
        super().synchronize(must_be_equal)
        vars(self).pop("_places", None)  # Layers may have been added or replaced since the last run.

    @contextmanager
    def round(self, multiply_adds: float) -> Iterator[None]:
        with super().round(multiply_adds):
            try:
                yield
            finally:
                self._checked_state = None
        self.graphs.is_interrupted = False
        self._read_results()

    def run(self, update: Callable[[Batch], None], batch: Batch) -> None:
        leaves: list[th.Tensor] = []
        state: list[th.Tensor] = []
        graph = self._graph_for(update, batch, leaves, state) if self._may_compile(batch) else None
        if not self._is_agreed(graph) or graph is None:
            self._checked_state = None
            self._read_results()
            super().run(update, batch)
            return

        with th.no_grad():
            th._foreach_copy_(graph.inputs[: len(leaves)], leaves)
        results, *outputs = graph.run(state)
        steps = graph.traced.steps
        self.updater.metrics = dict(zip(graph.metric_names, outputs[len(steps) :], strict=True))
        if graph.traced.moves_targets:
            self.updater.targets_updated_at = self.updater.timestep
        self._unread.append((steps, results, outputs[: len(steps)]))
        # A device is left to work until the round ends, unless the round may have to stop here.
        if results.is_cpu or graph.traced.can_stop:
            self._read_results()

    def _is_agreed(self, graph: UpdateGraph | None) -> bool:
        """Whether the other ranks run the same graph."""
        return True

    def _may_compile(self, batch: Any) -> bool:
        graphs = self.graphs
        if graphs.has_given_up or graphs.is_interrupted or self.updater.stopped:  # After a stop, no step is taken.
            return False
        if batch_sizes(batch) != {self.updater.full_batch_size}:
            graphs.declines.log("A batch that is smaller than the others runs uncompiled, since its size may vary.")
            return False
        if self._checked_state is None and graphs.hooks.any_is_set():
            graphs.declines.warn("The update runs uncompiled while a network or an optimiser has a hook.")
            return False
        return True

    def _graph_for(
        self, update: Callable[[Any], None], batch: Any, leaves: list[th.Tensor], state: list[th.Tensor]
    ) -> UpdateGraph | None:
        """It appends the batch's tensors to ``leaves``, and those of the policy and its optimisers to ``state``."""
        try:
            function = self._identify(update)
            tensors, state_form = self._checked_state or self._read_state()
            state += tensors
            constants: list[object] = []
            batch = general_form(batch, self._model.roster, leaves, constants)
            form = (tuple(constants), tuple(leaf.shape for leaf in leaves), state_form)
            hash(form)  # A user's batch may hold something that cannot be a key.
        except Exception as error:
            self.graphs.give_up(error)
            return None
        trace = partial(self._graph_class, self._model, update, batch, state)
        return self.graphs.find(function, form, trace, state)

    def _read_state(self) -> tuple[list[th.Tensor], Hashable]:
        state = [tensors[name] for tensors, name in self._places]
        for optimizer in self.updater.optimizers.values():
            state += adam.state_tensors(optimizer)
        is_frozen = tuple(not tensor.requires_grad for tensor in state)
        # A frozenset keeps its hash, whereas that of a tuple is computed anew for each look-up.
        result = state, frozenset([(is_frozen, layouts_of(state))])
        if is_library(type(self._model).__module__):  # A user's subclass may change tensors between two updates.
            self._checked_state = result
        return result

    def _identify(self, update: Callable[[Any], None]) -> Hashable:
        """The function and its arguments, which are equal for two callables that do the same."""
        call = update if isinstance(update, partial) else partial(update)
        if "<locals>" in getattr(call.func, "__qualname__", ""):
            raise NotCompilableError("it is a local function. Use a method, or a functools.partial of one")
        identity = (call.func, call.args, tuple(call.keywords.items()))
        self._functions.add(identity)
        # One for each agent is in order, as with HAPPO's actors.
        if len(self._functions) > len(self._model.roster) + 2 * MOST_CHANGES:
            raise NotCompilableError("its arguments keep changing. Put such a number into the batch, as a float")
        return identity

    @cached_property
    def _places(self) -> list[tuple[dict[str, Any], str]]:
        """Where each of the policy's tensors is kept. Moving a policy replaces some of them."""
        return [
            (tensors, name)
            for module in self._model.policy.modules()
            for tensors in (module._parameters, module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None
        ]

    def _read_results(self) -> None:
        """Wait for the device, and tell the updater of the losses, of a stop, or of a step that was refused."""
        unread = self._unread
        self._unread = []
        if not unread:
            return
        updater = self.updater
        numbers = iter(th.cat([results for _, results, _ in unread]).tolist())
        for steps, _, loss_sizes in unread:
            results = [(next(numbers), next(numbers)) for _ in steps]
            updater.stopped = bool(next(numbers))
            for trained, (loss, is_finite), sizes in zip(steps, results, loss_sizes, strict=True):
                if not is_finite:
                    raise updater.not_finite(trained.name, sizes)
                if not updater.stopped:
                    updater.losses[trained.name] = loss / trained.n_groups
