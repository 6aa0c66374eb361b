"""Who listens to whom, in a team that exchanges messages."""

from typing import Any

import torch as th

from sb3_marl.messages.actors import TalkingActors
from sb3_marl.policies.inputs import PredictInput
from sb3_marl.spaces.roster import AgentID
from sb3_marl.spaces.tensors import RnnSequence, batch_last, observation_tensors
from sb3_marl.training.algorithm import MultiAgentAlgorithm


def message_attention(
    model: MultiAgentAlgorithm, observation: Any, state: Any = None, episode_start: Any = None
) -> dict[AgentID, dict[AgentID, Any]]:
    """How much each agent listens to each other one, averaged over the rounds.

    The arguments after ``model`` are those of ``predict``, for the agents and sizes that it was trained with. For
    others, use ``load(path, env)``.

    :return: ``{listener: {speaker: weight}}``, with an array of weights for a batch. A listener's weights add up to at
        most 1, and the rest is what it gives to nobody.
    """
    if not (isinstance(model, MultiAgentAlgorithm) and isinstance(model.policy.acting_actor, TalkingActors)):
        raise ValueError(
            "This needs one model that was built with policy_kwargs={'message_size': ...}. For a side of a League or "
            "of MixedTeams, that is model_for(agent)[0]."
        )
    policy = model.policy
    inputs = PredictInput(policy.roster, observation, must_act=False)
    if not inputs.agents:
        return {}
    with th.inference_mode():
        raw = observation_tensors(policy.roster, inputs.observation, policy.device)
        observations = policy.with_lost_messages(policy.normalized(raw))
        if policy.rnn_size:
            (rnn_state,) = inputs.rnn_state(state, episode_start, (policy.rnn_size,))
            observations = observations._replace(sequence=RnnSequence(batch_last(rnn_state, policy.device)))
        _, senders, by_round = model.policy.acting_actor.exchange(observations)
        weights = th.stack(by_round).mean(0)
        if senders is not None:
            weights = weights.new_zeros(*weights.shape[:2], len(policy.roster)).scatter_add(2, senders, weights)
    by_listener = weights.permute(1, 2, 0).cpu().numpy()
    return {agent: inputs.numbers(by_listener[policy.roster.index[agent]], as_dict=True) for agent in inputs.agents}
