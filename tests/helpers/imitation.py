"""The insides of the imitation that tests reach."""

from dataclasses import replace

import numpy as np

#: For tests of what the reward alone teaches, and for those that need not wait for a cloning.
NO_CLONING = {"cloning_steps": 0, "cloning_weight": 0}


def gail_trainer(wrapper):
    return wrapper._trainer


def gail_loss(wrapper, batch_size):
    return wrapper._trainer.measure(batch_size)["loss"]


def rewards_in_form(wrapper, form, observation, actions):
    """The rewards of these steps if the wrapper had been given ``reward=form``. None keeps its own."""
    settings = wrapper._settings
    wrapper._settings = replace(settings, reward=form or settings.reward)
    rewards = wrapper.relabel(observation, actions, np.zeros(observation["team.present"].shape))
    wrapper._settings = settings
    return rewards


def gail_steps(wrapper):
    return wrapper._n_steps


def expert_actions(wrapper):
    return wrapper._experts.store.arrays["actions"]


def learner_actions(wrapper, batch_size):
    """The learner's half of a batch for an ensemble's pairs."""
    rows = wrapper._trainer._mostly_early_rows(batch_size, np.random.default_rng(0))
    return wrapper._trainer.recent.arrays["actions"][rows].ravel()


def expert_fold(wrapper, fold):
    """The actions in one fold of the demonstrations."""
    return set(wrapper._experts.sample(200, np.random.default_rng(0), fold)["actions"].ravel().tolist())


def cloning_term(model):
    return model.updater.regularizer
