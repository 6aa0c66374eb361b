"""The ways to run updates and to act, for speed or for ranks. Only this and ``kernels`` use the private names of torch."""
