"""The insides of the training that tests reach."""


def n_updates(model):
    return model.updater.n_updates


def last_observation(model):
    return model.collector.last_obs


def set_episode_count(model, n_episodes):
    model._lifetime_episodes = n_episodes


def n_rollouts(model):
    return model.trainer.counters.n_rollouts


def targets_equal_actors(model):
    actor, target = model.policy.copies_of("actor")
    return all(own.equal(copied) for own, copied in zip(actor.parameters(), target.parameters(), strict=True))
