"""Keeps a model's graphs, builds new ones, and says why when it cannot."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch as th

from sb3_marl.backends.compiling import NotCompilableError
from sb3_marl.backends.compiling.hooks import Hooks
from sb3_marl.backends.compiling.interrupts import Interrupted, ending_at_signals
from sb3_marl.backends.compiling.traced_update import UpdateGraph
from sb3_marl.backends.protocols import Learner
from sb3_marl.utils.declines import Declines

#: A value that has forced this many new graphs is taken to change for ever.
MOST_CHANGES = 3
#: The most forms of its inputs for which one function is compiled, as packed batches come in several widths. Also the
#: most graphs for one form.
_MOST_FORMS = 8


class Graphs:
    def __init__(self, model: Learner) -> None:
        self.declines = Declines()
        self.hooks = Hooks(model)
        self.has_given_up = False
        #: After a signal, training is about to stop. Until this round of updates has ended, nothing is compiled.
        self.is_interrupted = False
        #: For each function and each form of its inputs, the graphs for the different answers of the updater.
        self.by_function: dict[Hashable, dict[Hashable, list[UpdateGraph]]] = defaultdict(dict)
        self._model = model
        self._n_changes: Counter[tuple[Hashable, Hashable, str]] = Counter()

    def find(
        self, function: Hashable, form: Hashable, trace: Callable[[], UpdateGraph], state: Sequence[th.Tensor]
    ) -> UpdateGraph | None:
        """The graph that is right now, which is built if there is none. None leaves the work to eager code.

        :param form: what a graph takes for granted about its inputs, such as their shapes.
        """
        forms = self.by_function[function]
        if form not in forms and len(forms) >= _MOST_FORMS:
            self.declines.warn(f"The update runs uncompiled for further shapes of batch, after {_MOST_FORMS} of them.")
            return None
        graphs: list[UpdateGraph] = forms.setdefault(form, [])
        try:
            for graph in graphs:
                if graph.has_same_answers() and not graph.changed():
                    return graph
            self._drop_changed(graphs, function, form)
            name = type(self._model).__name__
            print(f"Compiling {name}'s update, which takes up to a minute unless it is cached.", file=sys.stderr)
            self.hooks = Hooks(self._model)  # There may be new layers.
            with ending_at_signals():
                graph = trace()
                graph.build_kernels(state)
        except Interrupted:
            self.is_interrupted = True
            self.declines.log("A signal has ended the compiling, so this round of updates runs uncompiled.")
            return None
        except Exception as error:
            self.give_up(error)
            return None
        graphs.append(graph)
        return graph

    def give_up(self, error: Exception) -> None:
        self.has_given_up = True
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line if isinstance(error, NotCompilableError) else f"of {type(error).__name__}: {first_line}"
        self.declines.warn(f"The update runs uncompiled, because {cause}.")

    def _drop_changed(self, graphs: list[UpdateGraph], function: Hashable, form: Hashable) -> None:
        changes = {graph: name for graph in graphs if (name := graph.changed())}
        graphs[:] = [graph for graph in graphs if graph not in changes]
        for name in set(changes.values()):
            self.declines.log(f"A graph is built anew, because {name} has changed.")
            self._n_changes[function, form, name] += 1
            if self._n_changes[function, form, name] >= MOST_CHANGES:
                raise NotCompilableError(f"it reads {name}, which keeps changing. Pass a schedule, if it takes one")
        if len(graphs) >= _MOST_FORMS:
            raise NotCompilableError("it takes too many different branches, or its optimiser's options keep changing")
