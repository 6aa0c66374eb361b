"""The agents, their spaces, and the arrays and tensors that carry them."""
