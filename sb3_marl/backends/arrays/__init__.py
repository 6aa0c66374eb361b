"""Acting in NumPy, whose small operations cost a fraction of torch's."""
