"""``distributed=True``: several processes, called ranks, train one model."""
