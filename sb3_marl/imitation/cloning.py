"""Behaviour cloning: supervised learning of the experts' actions."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import torch as th

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.backends.threads import multiply_adds_per_sample, threads_for
from sb3_marl.buffers.samplers import shuffled_episodes
from sb3_marl.buffers.store import Arrays
from sb3_marl.datasets.demonstrations import Demonstrations, DemonstrationSource, as_demonstrations
from sb3_marl.datasets.trajectories import Episode
from sb3_marl.imitation.steps import ACTIONS, CloningSteps, ExpertSteps, JointExpertSteps
from sb3_marl.players.lineup import SeveralModels, model_views
from sb3_marl.spaces.tensors import RnnSequence, action_tensors, observation_tensors
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.updater import HOLD_UPDATES, Loss, Updater
from sb3_marl.utils.validation import check_count, check_number

_Model = TypeVar("_Model", bound=MultiAgentAlgorithm | SeveralModels)
CLONING_STEPS = 2000
_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
#: A clone's observation statistics count as this many steps. Or the first steps of ``learn`` would rescale its inputs.
_SETTLED_COUNT = 100_000


def behavior_cloning(
    model: _Model,
    demonstrations: DemonstrationSource,
    *,
    gradient_steps: int = CLONING_STEPS,
    batch_size: int = _BATCH_SIZE,
    learning_rate: float = _LEARNING_RATE,
    hold_updates: int = HOLD_UPDATES,
) -> _Model:
    """Train a model's actors to choose the demonstrated actions, and return the model.

    Actors that none of the demonstrated agents uses stay as they are. An LSTM reads each agent's episodes from
    their start, and is trained through the model's ``sequence_length`` steps at a time.

    :param model: a model of any algorithm here. In a ``League`` or ``MixedTeams``, each side's model clones the
        agents that it plays.
    :param demonstrations: ``Demonstrations``, or the path of their file.
    :param gradient_steps: the number of Adam steps.
    :param batch_size: how many of each agent's demonstrated steps go into a batch.
    :param learning_rate: the rate at the start, which falls to 0.
    :param hold_updates: if ``learn`` follows, the actors wait for this many updates of the critics. An untrained
        critic would undo the cloning.
    """
    if not isinstance(model, MultiAgentAlgorithm | SeveralModels):
        raise ValueError(f"behavior_cloning takes a model such as MADDPG(...), not a {type(model).__name__}.")
    gradient_steps = check_count("gradient_steps", gradient_steps)
    batch_size = check_count("batch_size", batch_size)
    learning_rate = check_number("learning_rate", learning_rate, above=True)
    hold_updates = check_count("hold_updates", hold_updates, 0)
    # All demonstrations are checked before any model changes.
    for own_model, steps in steps_by_model(model, as_demonstrations(demonstrations)):
        fit_actors(own_model, steps, gradient_steps, batch_size, learning_rate)
        protect_clone(own_model, hold_updates)
    return model


def protect_clone(model: MultiAgentAlgorithm, hold_updates: int = HOLD_UPDATES) -> None:
    """Keep the start of ``learn`` from undoing a cloning, through new statistics or an untrained critic."""
    if model.policy.normalizer is not None:
        model.policy.normalizer.settle(_SETTLED_COUNT)
    model._warm_start(hold_updates)


def steps_by_model(
    learner: MultiAgentAlgorithm | SeveralModels, demonstrations: Demonstrations
) -> list[tuple[MultiAgentAlgorithm, CloningSteps]]:
    """Each model that plays a demonstrated agent, with its experts' steps."""
    if isinstance(learner, SeveralModels):
        by_model = _split_by_model(learner, demonstrations)
    else:
        by_model = [(learner, demonstrations)]
    return [
        (model, (ExpertSteps if model.policy.actor.decentralized else JointExpertSteps)(own, model.roster))
        for model, own in by_model
    ]


def _split_by_model(
    contest: SeveralModels, demonstrations: Demonstrations
) -> list[tuple[MultiAgentAlgorithm, Demonstrations]]:
    """Each model's demonstrations, under its own ids. One that plays several sides gets the episodes of them all."""
    for agent in demonstrations.agents:
        contest.roster.locate(agent)  # This refuses an unknown one.
    episodes: dict[MultiAgentAlgorithm, list[Episode]] = {}
    for model, view in model_views(contest, contest.roster, demonstrations.agents):
        ids = list(zip(view.sides[0], view.model_agents, strict=True))
        if view.reads_neighbors and view.sides[0] != view.model_agents:
            raise ValueError(
                f"The model of agent {view.sides[0][0]!r} knows it by another id, which the demonstrations' flags of "
                "neighbors do not follow. Pass only the first side's demonstrations."
            )
        for episode in demonstrations.episodes:
            episodes.setdefault(model, []).append({own: episode[agent] for agent, own in ids if agent in episode})
    return [(model, Demonstrations(own)) for model, own in episodes.items()]


def fit_actors(
    model: MultiAgentAlgorithm,
    steps: CloningSteps,
    gradient_steps: int,
    batch_size: int = _BATCH_SIZE,
    learning_rate: float = _LEARNING_RATE,
) -> float:
    """Minimise the cloning loss, and return the worst actor's last one. The target actors get the result too."""
    policy = model.policy
    roster = model.roster
    batches = _sequences(model, steps, batch_size) if policy.rnn_size else _steps(model, steps, batch_size)
    policy.note_masks(steps.store.arrays)
    if policy.normalizer is not None:
        policy.normalizer.update(steps.store.arrays)
        policy.normalizer.refresh()
    updater = Updater(roster.agents)
    updater.add_optimizer("cloning", FusedAdam(policy.actor.parameters()), [policy.actor])
    rnn_state = None
    with threads_for(multiply_adds_per_sample(policy.actor) * batch_size):
        for step, (batch, starts) in enumerate(islice(batches, gradient_steps)):
            observations = policy.normalized(observation_tensors(roster, batch, model.device))
            observations = policy.with_lost_messages(observations, model.generator)
            if starts is not None:
                if rnn_state is None:
                    rnn_state = th.zeros(len(roster), policy.rnn_size, starts.shape[2], device=model.device)
                observations = observations._replace(sequence=RnnSequence(rnn_state, starts))
            encoded = policy.actor.encode(observations, training=True)
            losses = policy.cloning_losses(observations, action_tensors(roster, batch[ACTIONS], model.device), encoded)
            if starts is not None:
                # Truncated backpropagation through time: the next batch goes on from this state, without its gradient.
                rnn_state = policy.actor.next_state(encoded, observations).detach()
            updater.start_round(step, learning_rate * (1 - step / gradient_steps))
            updater.step("cloning", Loss(policy.actor.averaged(losses, observations)))
    policy.copy_actors_to_targets()
    return float(policy.actor.group_means(losses.detach(), observations).max())


def _steps(model: MultiAgentAlgorithm, steps: CloningSteps, batch_size: int) -> Iterator[tuple[Arrays, None]]:
    while True:
        yield steps.sample(batch_size, model.rng), None


def _sequences(model: MultiAgentAlgorithm, steps: CloningSteps, batch_size: int) -> Iterator[tuple[Arrays, th.Tensor]]:
    """Batches of sequences that continue the last ones, with ``[agents, steps, sequences]`` flags for new lives."""
    length = min(model.sequence_length, batch_size)  # type: ignore[attr-defined]
    n_sequences = batch_size // length
    walks = [shuffled_episodes(lengths, model.rng) for _ in range(n_sequences) for lengths in steps.life_lengths]
    while True:
        walked = np.array([list(islice(walk, length)) for walk in walks])
        rows = walked.reshape(n_sequences, -1, length).transpose(2, 0, 1).reshape(length * n_sequences, -1)
        starts = steps.life_starts(rows).T.reshape(-1, length, n_sequences)
        yield steps.take(rows), th.as_tensor(starts, device=model.device)
