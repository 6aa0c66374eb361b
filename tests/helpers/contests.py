"""The insides of the contests that tests reach."""


def pool_of(league):
    return league._matchmaker.pools[0]


def snapshot_policies(league):
    return [snapshot.policy for pool in league._matchmaker.pools for snapshot in pool.snapshots]


def is_logged(model):
    """Whether it gathers metrics for the logs."""
    return model.trainer.tracker.is_logged
