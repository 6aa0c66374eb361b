"""Machine code for the CPU at hand, which Numba builds on first use. Internal.

``networks/mlps.py`` reads an MLP's layers as a ``Chain`` of steps. That takes this way to the CPU's vector registers:

=================================== ==================================================================================
``conditions``                      say whether the kernel may stand in for torch
``operator``                        runs a chain as one torch operator with a gradient; ``traced`` does so in a graph
``plans``                           check the tensors of a chain, and lay out its workspace
``passes``                          are the forward and the backward pass, one tile of samples at a time
``products``, ``activations``       do the arithmetic on a tile, along with ``tiles``
=================================== ==================================================================================

``building`` builds and caches any function, the tasks' too. Numba's code checks no bounds, so whoever calls a kernel
checks the shapes first. Importing Numba takes a while, so the modules that need it are imported on first use.
"""
