"""The probabilities with which ``predict`` samples discrete actions."""

from typing import Any

import numpy as np
import torch as th

from sb3_marl.backends.rollouts import RnnState
from sb3_marl.backends.threads import threads_for
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.policies.inputs import PredictInput
from sb3_marl.spaces.roster import ACTING, AgentID, JointObservation
from sb3_marl.spaces.tensors import RnnSequence, batch_last, observation_tensors


def action_probabilities(
    policy: MultiAgentPolicy, observation: Any, state: Any, episode_start: Any, action_masks: Any
) -> Any:
    """For the arguments of ``predict``, in the form that goes with ``observation``."""
    inputs = policy.read(observation, action_masks)
    if not inputs.agents:
        return {}
    return inputs.probabilities(probabilities_for(policy, inputs, state, episode_start))


def probabilities_for(
    policy: MultiAgentPolicy, inputs: PredictInput, state: Any, episode_start: Any
) -> dict[AgentID, np.ndarray]:
    """``option_probabilities``, for a user's ``state`` and ``episode_start``."""
    rnn_state = inputs.rnn_state(state, episode_start, (policy.rnn_size,)) if policy.rnn_size else ()
    return option_probabilities(policy, inputs.observation, rnn_state)


def option_probabilities(
    policy: MultiAgentPolicy, observation: JointObservation, rnn_state: RnnState
) -> dict[AgentID, np.ndarray]:
    """``[envs, options]`` for each agent, laid out as its action mask. They are 0 where it does not act."""
    roster = policy.roster
    acting = observation[ACTING]
    probabilities = {}
    with threads_for(policy.acting_cost * len(acting)), th.inference_mode():
        observations = policy.normalized(observation_tensors(roster, observation, policy.device, False))
        observations = policy.with_lost_messages(observations)
        if rnn_state:
            observations = observations._replace(sequence=RnnSequence(batch_last(rnn_state[0], policy.device)))
        by_block = zip(roster.blocks, policy.acting_actor(observations), observations.masks, strict=True)
        for block, outputs, mask in by_block:
            of_block = policy.action_head.probabilities(block.action, outputs, mask, policy.exploration)
            for agent, own in zip(block.agents, of_block.cpu().numpy(), strict=True):
                probabilities[agent] = own.T * acting[:, roster.index[agent], None]
    return probabilities
