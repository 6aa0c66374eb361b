"""``compile=True``: a whole update, from its losses to its target networks, runs as one compiled graph.

The algorithm's own ``update`` is traced once, with a backend whose primitives never look at a value::

    batch ----------.                                          .--> metrics and losses
    rates, noise ---+--> losses, gradients, clipping, Adam ----+
    weights --------'                                          '--> weights, in place

A graph is reused while a ``Snapshot`` of the Python values that it has read still holds, and the updater gives the
same answers, such as whether it is the actors' turn. So MATD3 has two graphs.
"""


class NotCompilableError(Exception):
    """Its message says why, and is shown to the user."""
