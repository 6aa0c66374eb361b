"""Finds or builds the graph for an update, feeds it, and hands its results to the ``Updater``."""

import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch as th

from sb3_marl.backends.compiling import adam, backends
from sb3_marl.backends.compiling.acting import CompiledActing
from sb3_marl.backends.compiling.batches import batch_sizes, general_form, own_copy
from sb3_marl.backends.compiling.conditions import Hooks, layouts_of
from sb3_marl.backends.compiling.errors import NotCompilableError
from sb3_marl.backends.compiling.interrupts import Interrupted, ending_at_signals
from sb3_marl.backends.compiling.tracing import Trace, trace
from sb3_marl.backends.updates import UpdateBackend
from sb3_marl.spaces.roster import ACTING, JointObservation

#: A value that has forced this many new graphs is taken to change for ever.
_MOST_CHANGES = 3


class _Graph(NamedTuple):
    trace: Trace
    function: backends.Function


class _Outcome(NamedTuple):
    """A graph's outputs, which may still be on their way."""

    step_names: list[Any]
    results: th.Tensor
    loss_sizes: Sequence[th.Tensor]


class CompiledBackend(UpdateBackend):
    compiles = True

    def __init__(self, model: Any) -> None:
        super().__init__(model.updater)
        self._model = model
        self._graphs: dict[Hashable, list[_Graph]] = {}
        self._n_changes: Counter[tuple[Hashable, str]] = Counter()
        self._n_forms: Counter[Hashable] = Counter()
        self._acting: CompiledActing | None = None
        self._has_given_up = False
        #: After a signal, training is about to stop. Until this round of updates has ended, nothing is compiled.
        self._is_interrupted = False
        self._has_told_of_hooks = False
        self._unread: list[_Outcome] = []
        self._device_generator: th.Generator | None = None

    @cached_property
    def _hooks(self) -> Hooks:
        return Hooks(self._model)

    @cached_property
    def _places(self) -> list[tuple[dict, str]]:
        """Where each of the policy's tensors is kept. Moving a policy replaces some of them."""
        model = self._model
        return [
            (tensors, name)
            for module in model.policy.modules()
            for tensors in (module._parameters, module._buffers)
            for name, tensor in tensors.items()
            if tensor is not None and tensor.dtype != th.float64
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> UpdateBackend:
        """A model's copy chooses a new backend, which builds its own graphs."""
        return UpdateBackend(copy.deepcopy(self.updater, memo))

    @contextmanager
    def round(self, multiply_adds: float) -> Iterator[None]:
        with super().round(multiply_adds):
            yield
        self.end_round()

    def run(self, update: Callable[[Any], None], batch: Any) -> None:
        if not self._run(update, batch, self.updater.full_batch_size):
            super().run(update, batch)

    @property
    def n_graphs(self) -> int:
        return sum(map(len, self._graphs.values()))

    def _run(self, update: Callable[[Any], None], batch: Any, full_size: int) -> bool:
        """Make the update and return True, or leave it to the caller.

        :param full_size: only batches of this size are compiled, since a smaller rest may differ every time.
        """
        # After a stop, the plain update takes no step.
        if (
            self._has_given_up
            or self._is_interrupted
            or self._model.updater.stopped
            or batch_sizes(batch) != {full_size}
        ):
            return False
        if self._hooks.on_layers() or self._hooks.on_gradients_or_steps():
            self._tell_of_hooks()
            return False
        leaves: list[th.Tensor] = []
        constants: list[Any] = []
        batch = general_form(batch, self._model.roster, leaves, constants)
        try:
            state = self._state()
            shapes = tuple(leaf.shape for leaf in leaves)
            is_frozen = tuple(not tensor.requires_grad for tensor in state)
            graph = self._graph_for(update, (tuple(constants), shapes, is_frozen, layouts_of(state)), batch, state)
        except Interrupted:
            self._is_interrupted = True
            return False
        except Exception as error:
            self._give_up(error)
            return False
        self._run_graph(graph, leaves, state)
        return True

    def decide(self, observation: JointObservation) -> Any:
        """An on-policy model's next actions, with their values. None leaves that to the caller."""
        if self._has_given_up or self._is_interrupted or self._hooks.on_layers():
            return None
        if not CompiledActing.can_run(self._model, observation):
            return None
        try:
            if self._acting is not None and not self._acting.conditions.hold():
                self._count_changes("acting", self._acting.conditions.changed_names())
                self._acting = None
            if self._acting is None or self._acting.n_envs != len(observation[ACTING]):
                self._announce("acting")
                with ending_at_signals():
                    self._acting = CompiledActing(self._model, observation)
                self._hooks = Hooks(self._model)  # There may be new layers.
        except Interrupted:
            self._is_interrupted = True
            return None
        except Exception as error:
            self._give_up(error)
            return None
        return self._acting.decide(observation, self._model.explorer.rnn_state)

    def end_round(self) -> None:
        self._is_interrupted = False
        self._read_outcomes()

    def _read_outcomes(self) -> None:
        """Wait for the device, and tell the updater of the losses, of a stop, or of a step that was refused."""
        outcomes = self._unread
        self._unread = []
        if not outcomes:
            return
        updater = self._model.updater
        numbers = iter(th.cat([outcome.results for outcome in outcomes]).tolist())
        for outcome in outcomes:
            steps = [(next(numbers), next(numbers)) for _ in outcome.step_names]
            updater.stopped = bool(next(numbers))
            for name, (loss, is_finite), sizes in zip(outcome.step_names, steps, outcome.loss_sizes, strict=True):
                if not is_finite:
                    raise updater.not_finite(name.name, sizes)
                if not updater.stopped:
                    updater.losses[name.name] = loss / name.n_groups

    def _state(self) -> list[th.Tensor]:
        state = [tensors[name] for tensors, name in self._places]
        for optimizer in self._model.updater.optimizers.values():
            if not adam.is_supported(optimizer):
                raise NotCompilableError(f"its optimiser, {type(optimizer).__name__}, is no plain Adam or AdamW")
            state += adam.state_tensors(optimizer)
        return state  # type: ignore[return-value]

    def _graph_for(self, update: Callable[[Any], None], form: Hashable, batch: Any, state: list[th.Tensor]) -> _Graph:
        """:param form: what a graph takes for granted about the batch and the state."""
        function, arguments = _identity(update)
        key = (function, arguments, form)
        graphs = self._graphs.setdefault(key, [])
        for graph in graphs:
            if graph.trace.conditions.hold():
                return graph

        if not graphs:
            self._count_form(function)
        self._count_changes(key, [name for graph in graphs for name in graph.trace.conditions.changed_names()])
        graphs[:] = [graph for graph in graphs if not graph.trace.conditions.changed_names()]
        graphs.append(self._build(update, batch, state))
        return graphs[-1]

    def _count_form(self, function: Hashable) -> None:
        """One form for each agent is in order, as with HAPPO's actors."""
        self._n_forms[function] += 1
        if self._n_forms[function] > len(self._model.agents) + _MOST_CHANGES:
            raise NotCompilableError("its arguments keep changing. Put such a number into the batch, as a float")

    def _count_changes(self, graph_key: Hashable, names: Sequence[str]) -> None:
        for name in set(names):
            self._n_changes[graph_key, name] += 1
            if self._n_changes[graph_key, name] >= _MOST_CHANGES:
                raise NotCompilableError(f"it reads {name}, which keeps changing. Pass a schedule, if it takes one")

    def _build(self, update: Callable[[Any], None], batch: Any, state: list[th.Tensor]) -> _Graph:
        model = self._model
        self._announce("update")
        # The graph reads its own copy of each batch, so the layout and the addresses of its inputs never change.
        batch, leaves = own_copy(batch)
        self._hooks = Hooks(model)  # There may be new layers.
        with ending_at_signals():
            traced = trace(model, update, batch, leaves, state)
            if traced.conditions.side_effect:  # The graph is right for this one update, which is not worth kernels.
                return _Graph(traced, traced.module)
            function = backends.compiled(traced.module, [*state, *traced.inputs])
        return _Graph(traced, backends.CudaGraph(function, model.device) if model.device.type == "cuda" else function)

    @th.no_grad()
    def _run_graph(self, graph: _Graph, leaves: list[th.Tensor], state: list[th.Tensor]) -> None:
        traced = graph.trace
        recorder = traced.recorder
        updater = self._model.updater
        th._foreach_copy_(traced.inputs[: len(leaves)], leaves)
        for number, present_value in recorder.numbers:
            number.fill_(present_value())
        for values, draw, generator in traced.noise:
            draw(values, generator=self._on_device(generator))

        results, *outputs = graph.function(*state, *traced.inputs)
        n_steps = len(recorder.step_names)
        updater.metrics = dict(zip(recorder.metric_names, outputs[n_steps:], strict=True))
        if recorder.moves_targets:
            updater.targets_updated_at = updater.timestep
        self._unread.append(_Outcome(recorder.step_names, results, outputs[:n_steps]))
        # A device is left to work until the round ends, unless the round may have to stop here.
        if results.is_cpu or recorder.can_stop:
            self._read_outcomes()

    def _on_device(self, generator: th.Generator | None) -> th.Generator | None:
        """On CUDA, a generator that is seeded from the model's, so that checkpoints need only that one's state."""
        device = self._model.device
        if generator is None or device.type == "cpu":
            return generator
        self._device_generator = self._device_generator or th.Generator(device)
        return self._device_generator.manual_seed(int(th.randint(2**62, (), generator=generator)))

    def _announce(self, part: str) -> None:
        name = type(self._model).__name__
        print(f"Compiling {name}'s {part}, which takes up to a minute unless it is cached.", file=sys.stderr)

    def _tell_of_hooks(self) -> None:
        if not self._has_told_of_hooks:
            self._has_told_of_hooks = True
            warnings.warn("The update runs uncompiled while a network or an optimiser has a hook.", stacklevel=2)

    def _give_up(self, error: Exception) -> None:
        self._has_given_up = True
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line if isinstance(error, NotCompilableError) else f"of {type(error).__name__}: {first_line}"
        warnings.warn(f"The update runs uncompiled, because {cause}.", stacklevel=2)


def _identity(update: Callable[[Any], None]) -> tuple[Hashable, Hashable]:
    """A function and its arguments, which are equal for two callables that do the same."""
    if isinstance(update, partial):
        return _identity(update.func)[0], (update.args, tuple(update.keywords.items()))
    if "<locals>" in update.__qualname__:
        raise NotCompilableError("it is a local function. Use a method, or a functools.partial of one")
    return update, ()
