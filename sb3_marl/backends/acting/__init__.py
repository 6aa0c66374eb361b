"""Acting with the CPU kernel, straight from an env's arrays.

Around its networks, acting is a chain of tiny operations, each of which costs torch several times what it costs NumPy.
The arrays are laid out as the tensors are, ``[agents, features, batch]``.
"""
