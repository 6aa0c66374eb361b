"""The insides of the contests that tests reach."""


def pool_of(league):
    return league._matchmaker.pools[0]
