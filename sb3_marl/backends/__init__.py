"""Ways to update and to act, for speed or for ranks. Only this and ``kernels`` use the private names of torch."""
