"""The training core: the bases of all algorithms, and the parts that they are made of."""
