"""Builds a model anew for other numbers of agents or entities, as a warm start from its own networks."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from sb3_marl.buffers.links import DONES
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.training.checkpoints import construct, constructor_arguments
from sb3_marl.training.fleets.settings import key_for_fleet, settings_for_fleet
from sb3_marl.training.fleets.stand_ins import (
    stand_ins_of,
    why_not_carried,
    why_spaces_differ,
)
from sb3_marl.training.fleets.weights import carry_actors, carry_critics, carry_other_modules, not_carried
from sb3_marl.training.model import Model
from sb3_marl.training.subclasses.additions import unaffected
from sb3_marl.training.updater import HOLD_UPDATES
from sb3_marl.utils.seeds import sampling_from

_Model = TypeVar("_Model", bound=Model)


def is_other_size(policy: MultiAgentPolicy, roster: Roster) -> bool:
    """Whether an env has other agents than the policy or, for an entity policy, perhaps other numbers of entities."""
    if policy.reads_neighbors and policy.roster.env_agents != roster.env_agents:
        return True
    if policy.reads_entities:
        return policy.roster.difference(roster) is not None
    return set(policy.roster.agents) != set(roster.agents)


def resized_actors(model: _Model, env_roster: Roster) -> _Model:
    """A copy that only acts, for the agents of this env. The model stays as it is."""
    stand_ins = _checked_stand_ins(model.policy, env_roster)
    roster = _roster_for(model.roster, env_roster, stand_ins)
    arguments = _arguments(model, roster) | {"distributed": False}
    added = model.additions
    build = partial(construct, type(model), roster, arguments, model.device, added.given_settings, actors_only=True)
    with sampling_from(0):
        resized = build()
        attributes = unaffected(added.states(), added.first_checksums, build, ())
    carry_actors(model.policy, resized.policy, stand_ins)
    resized.additions.restore(attributes, {})
    return resized


@contextmanager
def resizing(model: Model, env_roster: Roster) -> Iterator[None]:
    """Rebuild the model in place, for the env that the ``with`` block gives it. If anything fails, nothing changes."""
    stand_ins = _checked_stand_ins(model.policy, env_roster)
    if model.trainer.is_enlisted:
        raise ValueError("This model is one side of a League or of MixedTeams. Save it, and load that with the env.")
    if model.collector.is_running:
        raise ValueError("The number of agents cannot change during learn(). Call set_env between two calls of it.")
    difference = model.roster.difference(env_roster)
    had_steps = _has_steps(model)
    before = dict(vars(model))
    try:
        has_new_critics = _rebuild(model, _roster_for(model.roster, env_roster, stand_ins), stand_ins)
        yield
        _warn_of_losses(difference, had_steps, has_new_critics)
    except BaseException:
        vars(model).clear()
        vars(model).update(before)
        raise


def _checked_stand_ins(policy: MultiAgentPolicy, roster: Roster) -> dict[AgentID, AgentID]:
    known = policy.roster
    stand_ins = stand_ins_of(known, roster.agents)
    if policy.reads_entities:
        for agent in roster.agents:
            if agent not in stand_ins:
                raise not_carried(agent, "the model has no agent of its role")
    reason = why_not_carried(policy, roster)
    if reason is not None:
        raise ValueError(f"The env does not fit this model: {known.difference(roster)}. {reason}")
    return stand_ins


def _roster_for(known: Roster, env: Roster, stand_ins: dict[AgentID, AgentID]) -> Roster:
    """The env's agents. A model from logs keeps its own spaces, since its actions are scaled to their bounds."""
    if known.from_logs and why_spaces_differ(known, env) is None:
        spaces = {agent: known.agent_spaces[stand_in] for agent, stand_in in stand_ins.items()}
        return Roster(spaces, has_turns=known.has_turns, mask_keys=known.mask_keys, from_logs=True)
    flags = env.solo, env.n_frames, env.has_turns
    return Roster(env.agent_spaces, env.state_size, *flags, mask_keys=known.mask_keys, env_agents=env.env_agents)


def _arguments(model: Model, roster: Roster) -> dict[str, Any]:
    # The replay buffer is built anew, so a user may change its size for the new number of agents.
    buffer = {name: getattr(model, name) for name, entry in model.SETTINGS.items() if entry.fixed_by == "replay_buffer"}
    settings = model.saved_settings() | buffer | model.additions.arguments
    channel = model.policy.channel
    has_role_teams = model.critic_scope == "role" or isinstance(model.critic_scope, Mapping)
    if channel is not None and model.policy.message_groups is None and has_role_teams:
        # Those sides depend on the roles' sizes, since a role of one agent is no team. So name them as they are.
        sides = {f"side_{n}": [model.roster.agents[i] for i in side] for n, side in enumerate(channel.sides)}
        settings["policy_kwargs"] = {**settings["policy_kwargs"], "message_groups": sides}
    return settings_for_fleet(settings, model.roster, roster.agents)


def _rebuild(model: Model, roster: Roster, stand_ins: dict[AgentID, AgentID]) -> bool:
    """Run the constructor again on the same object, to which all parts refer. Return whether any critic is new."""
    cls = type(model)
    before = dict(vars(model))
    source = model.policy
    added = model.additions
    num_timesteps = model.num_timesteps
    seed = model.trainer.draw_seed()
    how = (roster, _arguments(model, roster), model.device, added.given_settings, not source.can_train)
    with sampling_from(seed):
        attributes = unaffected(added.states(), added.first_checksums, partial(construct, cls, *how), ())
        vars(model).clear()
        cls.__init__(model, **constructor_arguments(cls, *how))
    model.seed_generators(seed)

    carry_actors(source, model.policy, stand_ins)
    has_new_critics = source.can_train and not carry_critics(source, model.policy, stand_ins)
    carry_other_modules(source, model.policy)
    if model.limiter is not None and before["limiter"] is not None:
        model.limiter.take_multipliers(
            before["limiter"], partial(key_for_fleet, known=source.roster, agents=roster.agents)
        )
    model._warm_start(HOLD_UPDATES if has_new_critics or not source.can_train else 0)

    # What the user has set on the model stays too.
    vars(model).update({name: before[name] for name in before.keys() - vars(model).keys() if not name.startswith("_")})
    model.additions.unopened_subclass = added.unopened_subclass
    model.additions.restore(attributes, {})
    if before["_custom_logger"]:
        model.set_logger(before["_logger"])
    model.num_timesteps = num_timesteps
    return has_new_critics


def _has_steps(model: Model) -> bool:
    """Whether the model holds replayed steps, logs or an unfinished rollout."""
    buffer = (model._get_recent_state() or {}).get("buffer")
    return buffer is not None and bool(
        len(buffer["arrays"].get(DONES, ())) or buffer.get("logs") or buffer.get("leftover")
    )


def _warn_of_losses(difference: str | None, had_steps: bool, has_new_critics: bool) -> None:
    losses = []
    if has_new_critics:
        losses.append(
            "Only the actors carry over: critics that depend on the number of agents or entities are new, and may at "
            "first make the team worse. A pooled_critic does not depend on the number of agents."
        )
    if had_steps:
        losses.append("The stored steps do not fit it, and are dropped.")
    if losses:
        warnings.warn(f"The model is built anew for this env: {difference}. {' '.join(losses)}", stacklevel=5)
