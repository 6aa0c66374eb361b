"""Machine code for the CPU at hand, which Numba builds on first use. Internal.

An MLP takes this way from torch to the CPU's vector registers, and each module calls only those below it:

=============== =====================================================================================
``layers``      reads torch's modules as a ``Chain`` of steps, or declines and leaves them to torch
``operator``    runs a chain as one torch operator with a gradient
``plans``       checks the tensors of a chain, and lays out its workspace
``passes``      the forward and the backward pass, one tile of samples at a time
``products``    the two matrix products, written as LLVM instructions
=============== =====================================================================================

Numba's code checks no bounds, so whoever calls a kernel checks the shapes first. Importing Numba takes a while, so the
modules that need it are imported on first use.
"""
