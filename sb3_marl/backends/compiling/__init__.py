"""``compile=True``: a whole update, from its losses to its target networks, runs as one compiled graph.

The algorithm's own ``update`` is run once with a recorder in place of its ``Updater``::

    batch ----------.                                          .--> metrics and losses
    rates, noise ---+--> losses, gradients, clipping, Adam ----+
    weights --------'                                          '--> weights, in place

What Python decided on the way, such as whether it was the actors' turn, is kept as the graph's conditions. An update
uses the graph whose conditions hold, so MATD3 has two graphs.
"""
