"""Behaviour cloning: supervised learning of the experts' actions."""

from typing import Any, TypeVar

from stable_baselines3.common.utils import update_learning_rate

from sb3_marl.base.algorithm import HOLD_UPDATES, TeamAlgorithm
from sb3_marl.batches import action_tensors, observation_tensors
from sb3_marl.checks import check_count, check_number
from sb3_marl.imitation.demonstrations import as_demonstrations
from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.losses import weighted
from sb3_marl.networks.descent import descend
from sb3_marl.networks.optimizers import FusedAdam

_Model = TypeVar("_Model", bound=TeamAlgorithm)


def behavior_cloning(
    model: _Model,
    demonstrations: Any,
    *,
    gradient_steps: int = 2000,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
    hold_updates: int = HOLD_UPDATES,
) -> _Model:
    """Train a model's actors to choose the demonstrated actions, and return the model.

    Actors that none of the demonstrated agents uses stay as they are.

    :param model: a model of any algorithm here.
    :param demonstrations: ``Demonstrations``, or the path of their file.
    :param gradient_steps: the number of Adam steps.
    :param batch_size: steps of each agent in each of them.
    :param learning_rate: the rate at the start, which falls to 0.
    :param hold_updates: if ``learn`` follows, the actors wait for this many updates of the critics. An untrained
        critic would undo the cloning.
    """
    if not isinstance(model, TeamAlgorithm):
        raise ValueError(f"behavior_cloning takes a model such as MADDPG(...), not a {type(model).__name__}.")
    gradient_steps, batch_size = check_count("gradient_steps", gradient_steps), check_count("batch_size", batch_size)
    learning_rate = check_number("learning_rate", learning_rate, above=True)
    hold_updates = check_count("hold_updates", hold_updates, 0)
    policy, team = model.policy, model.team
    if policy.memory_size:
        raise ValueError(
            "behavior_cloning learns from single steps, which cannot train an LSTM. Use GAILRewardWrapper."
        )
    steps = ExpertSteps(as_demonstrations(demonstrations), team)
    if policy.normalizer is not None:
        policy.normalizer.update(steps.observation)
        policy.normalizer.refresh()
    optimizer = FusedAdam(policy.actor.parameters())
    for step in range(gradient_steps):
        observation, actions = steps.sample(batch_size, model._rng)
        observations = policy.normalized(observation_tensors(team, observation, model.device))
        losses = policy.cloning_losses(observations, action_tensors(team, actions, model.device))
        update_learning_rate(optimizer, learning_rate * (1 - step / gradient_steps))
        descend(
            "cloning", [policy.actor], optimizer, weighted(losses, policy.actor.loss_weights(observations)), None, step
        )
    model._after_cloning(hold_updates)
    return model
