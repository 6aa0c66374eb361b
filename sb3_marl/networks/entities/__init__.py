"""Networks that are given as a list of layers, and can read sets of entities."""
