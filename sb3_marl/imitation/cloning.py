"""Behaviour cloning: supervised learning of the experts' actions."""

from typing import TypeVar

from sb3_marl.imitation.demonstrations import DemonstrationSource, as_demonstrations
from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.networks.optimizers import FusedAdam
from sb3_marl.spaces.tensors import action_tensors, observation_tensors
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.contest_protocol import Contest
from sb3_marl.training.updater import HOLD_UPDATES, Loss, Updater
from sb3_marl.utils.threads import multiply_adds_per_sample, threads_for
from sb3_marl.utils.validation import check_count, check_number

_Model = TypeVar("_Model", bound=MultiAgentAlgorithm)


def behavior_cloning(
    model: _Model,
    demonstrations: DemonstrationSource,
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
    :param batch_size: how many of each agent's demonstrated steps go into a batch.
    :param learning_rate: the rate at the start, which falls to 0.
    :param hold_updates: if ``learn`` follows, the actors wait for this many updates of the critics. An untrained
        critic would undo the cloning.
    """
    if isinstance(model, Contest):
        raise ValueError("behavior_cloning takes the model of one side. Pass contest.model_for(agent)[0].")
    if not isinstance(model, MultiAgentAlgorithm):
        raise ValueError(f"behavior_cloning takes a model such as MADDPG(...), not a {type(model).__name__}.")
    gradient_steps = check_count("gradient_steps", gradient_steps)
    batch_size = check_count("batch_size", batch_size)
    learning_rate = check_number("learning_rate", learning_rate, above=True)
    hold_updates = check_count("hold_updates", hold_updates, 0)
    policy = model.policy
    roster = model.roster
    if policy.memory_size:
        raise ValueError(
            "behavior_cloning learns from single steps, which cannot train an LSTM. Use GAILRewardWrapper."
        )
    steps = ExpertSteps(as_demonstrations(demonstrations), roster)
    if policy.normalizer is not None:
        policy.normalizer.update(steps.observation)
        policy.normalizer.refresh()
    updater = Updater(roster.agents)
    updater.add_optimizer("cloning", FusedAdam(policy.actor.parameters()), [policy.actor])
    with threads_for(multiply_adds_per_sample(policy.actor) * batch_size):
        for step in range(gradient_steps):
            observation, actions = steps.sample(batch_size, model.rng)
            observations = policy.normalized(observation_tensors(roster, observation, model.device))
            losses = policy.cloning_losses(observations, action_tensors(roster, actions, model.device))
            updater.start_round(step, learning_rate * (1 - step / gradient_steps))
            updater.step("cloning", Loss(policy.actor.averaged(losses, observations)))
    model._warm_start(hold_updates)
    return model
