"""Finds what the package offers today, in the form of ``public_api.txt``.

``python -m tests.public_api`` adds what is new to that file. It never removes anything.
"""

import argparse
import inspect
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import yaml

import sb3_marl
from examples.pqn import PQN
from sb3_marl import extend
from sb3_marl.algorithms import ALGORITHMS, ALIASES
from sb3_marl.cli import build_parser
from sb3_marl.envs.make import BATCHED_TASKS

LIST = Path(__file__).with_name("public_api.txt")
PACKAGE = Path(sb3_marl.__file__).parent
DOCS = PACKAGE.parent / "docs"

# The algorithm passes these their other arguments, so only their options are public.
BUFFERS = ("sb3_marl.buffers.ReplayBuffer", "sb3_marl.buffers.PrioritizedReplayBuffer")
# Users get these from us, and never build them.
RESULTS = (
    "sb3_marl.Tournament",
    "sb3_marl.SB3Model",
    "sb3_marl.runtime.Team",
    "sb3_marl.EnvReport",
    "sb3_marl.Recommendation",
    "sb3_marl.Evaluation",
    "sb3_marl.CheckpointError",
)


def listed():
    """The file's (subject, name) pairs."""
    lines = [line for line in LIST.read_text().splitlines() if line and not line.startswith("#")]
    entries = [line.split(": ") for line in lines]
    return {(subject, name) for subject, names in entries for name in names.split()}


def offered():
    """The package's (subject, name) pairs."""
    entries = [*_module(sb3_marl), *_command(build_parser(), "sb3-marl"), *_catalogues()]
    return {(subject, name) for subject, names in entries for name in names}


def as_lines(pairs):
    by_subject = defaultdict(list)
    for subject, name in sorted(pairs):
        by_subject[subject].append(name)
    return "".join(f"{subject}: {' '.join(names)}\n" for subject, names in by_subject.items())


def _module(module):
    yield f"{module.__name__} exports", module.__all__
    for name in module.__all__:
        value = getattr(module, name)
        path = f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from _module(value)
        elif value in ALGORITHMS.values():
            yield from _algorithm(value, path)
        elif module is extend and inspect.isclass(value):
            yield from _extension_class(value, path)
        elif inspect.isclass(value):
            yield from _class(value, path)
        elif callable(value):
            yield from _arguments(value, path)


def _arguments(function, path):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if _is_named(p)]
    positional = [p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD]
    yield f"{path} takes", [p.name for p in named]
    yield f"{path} takes by position", [f"{place}={name}" for place, name in enumerate(positional, 1)]
    yield f"{path} needs", [p.name for p in named if p.default is p.empty]


def _is_named(parameter):
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name[0] != "_"


def _constructors(cls):
    """A class's constructor, and those that it hands its ``**kwargs`` to. ``**unknown`` only catches misspellings."""
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
            yield parameters
            if not any(p.kind is p.VAR_KEYWORD and p.name != "unknown" for p in parameters):
                return


def _options(cls):
    parameters = [parameter for constructor in _constructors(cls) for parameter in constructor]
    return [p.name for p in parameters if _is_named(p) and p.default is not p.empty]


def _positional(cls):
    """A constructor's ``*args`` stand for the further positional arguments of the next one."""
    names = []
    for parameters in _constructors(cls):
        names += [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][len(names) :]
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            break
    return names


def _members(owner, names, path):
    yield f"{path} has", names
    for name in names:
        member = getattr(owner, name, None)
        if inspect.isroutine(member):
            yield from _arguments(member, f"{path}.{name}")


def _members_in_reference(path):
    found = re.search(rf"::: {re.escape(path)}\n +options: (.*)", (DOCS / "reference.md").read_text())
    return yaml.safe_load(found[1])["members"] if found else []


def _class(cls, path):
    if path in BUFFERS:
        yield f"{path} takes", _options(cls)
    elif path not in RESULTS:
        yield from _arguments(cls.__init__ if "__init__" in vars(cls) else cls, path)
    fields = inspect.get_annotations(cls)
    yield from _members(
        cls, [name for name in _members_in_reference(path) if hasattr(cls, name) or name in fields], path
    )


def _extension_class(cls, path):
    """Many of the promised attributes exist only on instances."""
    if cls in (extend.Loss, extend.TeamMixer):
        yield from _arguments(cls, path)
    if cls in (extend.OffPolicyLearner, extend.OnPolicyLearner):
        yield f"{path} takes", _options(cls)
    instance = extension_instance(cls)
    yield from _members(instance, [name for name in promised_members(cls) if hasattr(instance, name)], path)


def promised_members(cls):
    name = next(name for name in extend.__all__ if getattr(extend, name) is cls)
    return _members_in_reference(f"sb3_marl.extend.{name}")


def extension_instance(cls):
    return next(instance for instance in _extension_instances() if isinstance(instance, cls))


@cache
def _extension_instances():
    """Models of both kinds, their parts, and what their updates get."""
    instances = [extend.AlgorithmReport({}, [], {}), extend.Loss(None), extend.AgentColumn()]

    class OffPolicy(sb3_marl.MADDPG):
        def update(self, batch):
            instances.extend([batch, batch.observations])

    class OnPolicy(sb3_marl.HAPPO):
        def learn_from(self, rollout):
            instances.extend([rollout, next(rollout.minibatches())])
            super().learn_from(rollout)

    task = "batched/simple_spread"
    off_policy = OffPolicy("MlpPolicy", task, buffer_size=9, learning_starts=0, device="cpu").learn(4)
    on_policy = OnPolicy("MlpPolicy", task, n_steps=2, n_epochs=1, device="cpu").learn(2)
    policy = off_policy.policy
    parts = [policy.actor, policy.critic[0], off_policy.updater, off_policy.roster, extend.TeamMixer(off_policy.roster)]
    q_learner = PQN("MlpPolicy", task, device="cpu")
    return [*instances, *parts, off_policy, policy, on_policy, on_policy.policy, q_learner, q_learner.policy]


def _algorithm(cls, path):
    yield from _arguments(cls, path)
    yield f"{path} takes", _options(cls)
    yield f"{path} takes by position", [f"{place}={name}" for place, name in enumerate(_positional(cls), 1)]
    yield f"{path} has the policies", cls.policy_aliases
    for name, policy in cls.policy_aliases.items():
        yield f"{path} with {name} takes the policy_kwargs", policy.option_defaults()

    model = cls("MlpPolicy", "batched/simple_spread", device="cpu")
    about_models = (DOCS / "api.md").read_text().split("A model has")[1]
    documented = re.findall(r"`(\w+)`", about_models) + _members_in_reference(path)
    yield from _members(model, [name for name in documented if hasattr(model, name)], path)
    yield f"{path} keeps the settings", [name for name in _options(cls) if hasattr(model, name)]


def _command(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield f"{command} has the commands", action.choices
            for name, subparser in action.choices.items():
                yield from _command(subparser, f"{command} {name}")
            continue
        names = action.option_strings or [action.dest.upper()]
        yield f"{command} takes", names
        yield f"{command} {names[-1]} may be", action.choices or []
        if action.required and action.nargs != "*":
            yield f"{command} needs", names


def _catalogues():
    yield "--algo may be", [*ALGORITHMS, *ALIASES]
    yield "--env may be", BATCHED_TASKS
    for name, task in BATCHED_TASKS.items():
        yield f"{name} takes", _options(resolve_name(task))
    yield "--preset may be", yaml.safe_load((PACKAGE / "zoo" / "presets.yml").read_text())
    yield "The zoo holds", [f"{algo}/{env}" for algo, env in sb3_marl.zoo.available()]


if __name__ == "__main__":
    header = "".join(line for line in LIST.read_text().splitlines(keepends=True) if line.startswith("#"))
    LIST.write_text(header + as_lines(listed() | offered()))
