"""Behaviour cloning: supervised learning of the experts' actions."""

from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import torch as th

from sb3_marl.backends.adam import FusedAdam
from sb3_marl.backends.threads import multiply_adds_per_sample, threads_for
from sb3_marl.imitation.demonstrations import AgentSteps, Demonstrations, DemonstrationSource, as_demonstrations
from sb3_marl.imitation.steps import ExpertSteps
from sb3_marl.spaces.roster import JointObservation
from sb3_marl.spaces.tensors import Memory, action_tensors, observation_tensors
from sb3_marl.training.algorithm import MultiAgentAlgorithm
from sb3_marl.training.contest_protocol import Contest
from sb3_marl.training.updater import HOLD_UPDATES, Loss, Updater
from sb3_marl.utils.validation import check_count, check_number

_Model = TypeVar("_Model", bound=MultiAgentAlgorithm)
#: Observations, the experts' actions in [-1, 1], and the memory that an LSTM starts from.
_Batch = tuple[JointObservation, np.ndarray, Memory | None]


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

    Actors that none of the demonstrated agents uses stay as they are. An LSTM reads each agent's episodes from
    their start, and is trained through the model's ``sequence_length`` steps at a time.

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
    demonstrations = as_demonstrations(demonstrations)
    steps = ExpertSteps(demonstrations, roster)
    if policy.rnn_size:
        batches = _sequences(model, steps, demonstrations, batch_size)
    else:
        batches = _steps(model, steps, batch_size)
    policy.note_masks(steps.observation)
    if policy.normalizer is not None:
        policy.normalizer.update(steps.observation)
        policy.normalizer.refresh()
    updater = Updater(roster.agents)
    updater.add_optimizer("cloning", FusedAdam(policy.actor.parameters()), [policy.actor])
    with threads_for(multiply_adds_per_sample(policy.actor) * batch_size):
        for step, (observation, actions, memory) in enumerate(islice(batches, gradient_steps)):
            observations = policy.normalized(observation_tensors(roster, observation, model.device, memory=memory))
            losses = policy.cloning_losses(observations, action_tensors(roster, actions, model.device))
            updater.start_round(step, learning_rate * (1 - step / gradient_steps))
            updater.step("cloning", Loss(policy.actor.averaged(losses, observations)))
    model._warm_start(hold_updates)
    return model


def _steps(model: MultiAgentAlgorithm, steps: ExpertSteps, batch_size: int) -> Iterator[_Batch]:
    while True:
        yield *steps.sample(batch_size, model.rng), None


def _sequences(
    model: MultiAgentAlgorithm, steps: ExpertSteps, demonstrations: Demonstrations, batch_size: int
) -> Iterator[_Batch]:
    """Truncated backpropagation through time: each sequence goes on from the last batch's, and from its LSTM state."""
    length = min(model.sequence_length, batch_size)  # type: ignore[attr-defined]
    n_sequences = batch_size // length
    n_agents = len(model.roster)
    lives = {entry["agent"]: _life_lengths(entry) for entry in demonstrations._by_agent()}
    # An agent without demonstrations is absent, and any row will do for it.
    lengths = [lives.get(agent, np.ones(1, int)) for agent in model.agents]
    walks = [_walk(own_lengths, model.rng) for _ in range(n_sequences) for own_lengths in lengths]
    state = th.zeros(n_agents, model.policy.rnn_size, n_sequences, device=model.device)
    while True:
        walked = np.array([list(islice(walk, length)) for walk in walks]).reshape(n_sequences, n_agents, length, 2)
        rows, starts = walked.T
        memory = Memory(state, th.as_tensor(starts.swapaxes(0, 1) > 0, device=model.device))
        yield *steps.take(rows.swapaxes(1, 2).reshape(-1, n_agents)), memory
        state = memory.after


def _life_lengths(entry: AgentSteps) -> np.ndarray:
    """An LSTM forgets when its episode ends, and when its agent terminates, even if it respawns."""
    ends = np.union1d(entry["lengths"].cumsum(), 1 + np.flatnonzero(entry.get("terminated", [])))
    return np.diff(ends[ends > 0], prepend=0)


def _walk(lengths: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[int, bool]]:
    """One agent's rows, in one random life after another, each with whether it starts that life."""
    first_rows = lengths.cumsum() - lengths
    life = rng.integers(len(lengths))
    # The first life is cut short, so that walks through lives of one length are not all at the same step.
    n_steps = 1 + rng.integers(lengths[life])
    while True:
        for step in range(n_steps):
            yield first_rows[life] + step, step == 0
        life = rng.integers(len(lengths))
        n_steps = lengths[life]
