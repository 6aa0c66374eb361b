"""Checks that an algorithm serves as any other does: with unlike agents, shared networks, and files."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.algorithms import load
from sb3_marl.envs.batched import Role
from sb3_marl.evaluation.conformance.games import CHOICE, LEVER, Lottery, vector
from sb3_marl.evaluation.conformance.subject import (
    SHORT_RUN,
    Fault,
    NotApplicable,
    Subject,
    changed_parts,
    differing_parts,
    weights_of,
)

_OBSERVATION_SPACES: list[spaces.Space] = [
    vector(3),
    spaces.Discrete(3),
    spaces.Dict(position=vector(2), mood=spaces.Discrete(2)),
    spaces.Box(0, 255, (6, 6, 3), np.uint8),
]
_ACTION_SPACES: list[spaces.Space] = [
    spaces.Discrete(3),
    spaces.MultiDiscrete([2, 3]),
    spaces.Box(0.0, 2.0, (2,)),
    spaces.Box(-np.inf, np.inf, (1,)),
    spaces.Dict(move=LEVER, say=CHOICE),
]
_KEEP_IN_POLICY = "Assign every network and every tensor that changes to self.policy, and step them with self.updater."


def check_spaces(subject: Subject) -> None:
    """One agent for each action space that the algorithm takes, and two for each observation space."""
    simple = subject.simple_spaces()[0]
    roles = [Role(2, space, simple) for space in _OBSERVATION_SPACES if subject.takes(simple, space)]
    roles += [Role(1, vector(1), space) for space in _ACTION_SPACES if subject.takes(space)]
    env = Lottery({f"role{number}": role for number, role in enumerate(roles)})
    if subject.cls.unsupported_reason(env.sb3_marl_roster) is not None:
        raise NotApplicable("it refuses agents whose spaces differ")
    model = subject.run(subject.build(env))
    for agent, action in _actions(model).items():
        space = model.roster.agent_spaces[agent][1]
        if not space.contains(action):
            raise Fault(f"predict gave {action!r} for the space {space}. Refuse that space in unsupported_reason.")


def check_groups(subject: Subject) -> None:
    """Actors and critics that are shared by all, by some, and not alike."""
    sharings = [("shared", "shared"), ({"pair": ["agent_0", "agent_2"]}, None), ("shared", "independent")]
    refusals = []
    for policy_groups, critic_groups in sharings:
        try:
            model = subject.build(subject.lottery(), policy_groups=policy_groups, critic_groups=critic_groups)
        except ValueError as refusal:
            refusals.append(refusal)
            continue
        before = weights_of(model.policy)
        if "actor" not in changed_parts(before, weights_of(subject.run(model).policy)):
            raise Fault(f"With policy_groups={policy_groups!r}, the actors never changed. Step each group's optimiser.")
    if len(refusals) == len(sharings):
        raise NotApplicable(f"it refuses shared networks ({refusals[0]})")


def check_saving(subject: Subject) -> None:
    model = subject.run(subject.build(subject.lottery()))
    for exclude in ([], ["critic"]):
        loaded = load(_saved(model, exclude=exclude), device=model.device)
        if type(loaded) is not subject.cls:
            raise Fault(f"Its checkpoint opens as {type(loaded)}. Give the class a name of its own.")
        if not _act_alike(model, loaded):
            raise Fault(
                f"After save(exclude={exclude}) and load, predict gives other actions. "
                "See that the policy's act() needs only its actor."
            )


def check_resuming(subject: Subject) -> None:
    unbroken = subject.run(subject.build(subject.lottery(deaths=True)))
    file = _saved(unbroken, include=unbroken.extras)
    resumed = subject.cls.load(file, subject.lottery(deaths=True), device=unbroken.device)
    for model in (unbroken, resumed):
        model.learn(SHORT_RUN, log_interval=None, reset_num_timesteps=False)
    if differing_parts(unbroken, resumed):
        raise Fault(
            "A run that is saved and resumed differs from one that never stopped, so something is not saved. "
            + _KEEP_IN_POLICY
        )


def check_warm_start(subject: Subject) -> None:
    """Actors that were trained elsewhere get new critics. Off-policy ones must wait for those to learn."""
    trained = subject.run(subject.build(subject.lottery()))
    model = subject.cls.load(_saved(trained, exclude=["critic"]), subject.lottery(), device=trained.device)
    before = weights_of(model.policy)
    subject.run(model)
    has_moved = "actor" in changed_parts(before, weights_of(model.policy))
    if has_moved and hasattr(model.policy, "critic") and not model.updater.actors_may_learn():
        raise Fault(
            "Pretrained actors climb their untrained critics at once, which undoes their training. "
            "Step them only if self.updater.actors_may_learn()."
        )


def _saved(model: Any, **parts: Iterable[str]) -> io.BytesIO:
    file = io.BytesIO()
    model.save(file, **parts)
    return file


def _actions(model: Any) -> dict[str, Any]:
    observations = {}
    for agent, (space, _) in model.roster.agent_spaces.items():
        space.seed(0)
        observations[agent] = space.sample()
    return model.predict(observations, deterministic=True)[0]


def _act_alike(model: Any, other: Any) -> bool:
    observation = model.get_env().reset()
    return np.array_equal(*(each.predict(observation, deterministic=True)[0] for each in (model, other)))
