"""Checks that an algorithm works with unlike agents, shared networks, and checkpoints."""

import io
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_marl.algorithms import load
from sb3_marl.envs.batched import Role
from sb3_marl.evaluation.conformance.games import CHOICE, LEVER, Lottery, vector
from sb3_marl.evaluation.conformance.subject import SHORT_RUN, Fault, NotApplicable, Subject, differing_parts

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


def check_spaces(subject: Subject) -> None:
    """One agent for each action space that the algorithm takes, and two for each observation space."""
    simple = subject.simple_spaces[0]
    roles = [Role(2, space, simple) for space in _OBSERVATION_SPACES if subject.takes(simple, space)]
    roles += [Role(1, vector(1), space) for space in _ACTION_SPACES if subject.takes(space, vector(1))]
    env = Lottery({f"role{number}": role for number, role in enumerate(roles)})
    subject.skip_if_refused(env, "agents whose spaces differ")
    model = subject.run(subject.build(env))
    observations = {agent: space.sample() for agent, (space, _) in model.roster.agent_spaces.items()}
    for agent, action in model.predict(observations, deterministic=True)[0].items():
        space = model.roster.agent_spaces[agent][1]
        if not space.contains(action):
            raise Fault(f"predict gave {action!r} for the space {space}. Refuse that space in unsupported_reason.")


def check_groups(subject: Subject) -> None:
    """Networks that all agents share, that a pair shares, and shared actors with independent critics."""
    sharings = [("shared", "shared"), ({"pair": ["agent_0", "agent_2"]}, None), ("shared", "independent")]
    refusals = []
    for policy_groups, critic_groups in sharings:
        build = partial(subject.build, policy_groups=policy_groups, critic_groups=critic_groups)
        try:
            untrained = build(subject.lottery())
        except ValueError as refusal:
            refusals.append(refusal)
            continue
        if "actor" not in differing_parts(untrained, subject.run(build(subject.lottery()))):
            raise Fault(f"With policy_groups={policy_groups!r}, the actors never changed. Step each group's optimiser.")
    if len(refusals) == len(sharings):
        raise NotApplicable(f"it refuses shared networks ({refusals[0]})")


def check_saving(subject: Subject) -> None:
    model = subject.trained
    observation = subject.lottery().reset()
    for exclude in ([], ["critic"]):
        loaded = load(_saved(model, exclude=exclude), device=model.device)
        if type(loaded) is not subject.cls:
            raise Fault(f"Its checkpoint opens as {type(loaded)}. Give the class a name of its own.")
        if not np.array_equal(*(each.predict(observation, deterministic=True)[0] for each in (model, loaded))):
            raise Fault(
                f"After save(exclude={exclude}) and load, predict gives other actions. "
                "See that the policy needs only its actor to act."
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
            "Assign every network and every tensor that changes to self.policy, and step them with self.updater."
        )


def check_warm_start(subject: Subject) -> None:
    """Actors that were trained elsewhere get new critics. Off-policy ones must wait for those to learn."""
    trained = subject.trained
    model = subject.cls.load(_saved(trained, exclude=["critic"]), subject.lottery(), device=trained.device)
    has_moved = "actor" in differing_parts(trained, subject.run(model))
    if has_moved and hasattr(model.policy, "critic") and not model.updater.actors_may_learn():
        raise Fault(
            "Pretrained actors climb their untrained critics at once, which undoes their training. "
            "Step them only if self.updater.actors_may_learn()."
        )


def _saved(model: Any, **parts: Iterable[str]) -> io.BytesIO:
    file = io.BytesIO()
    model.save(file, **parts)
    return file
