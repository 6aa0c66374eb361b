"""Saves and loads models.

A checkpoint holds the agents, the settings, each part's progress, and the tensors. ``load`` calls the class's real
constructor with a ``Blueprint`` in place of the env, and then fills in the rest.
"""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv

from sb3_marl.backends.distributed.files import (
    checkpoint_for,
    gathering,
    own_part,
    running_statistics,
    set_running_statistics,
)
from sb3_marl.backends.distributed.ranks import ALONE, Ranks, is_under_torchrun
from sb3_marl.envs.contract import roster_of
from sb3_marl.policies.agent_weights import carry_actors, check_fit
from sb3_marl.spaces.roster import AgentID, Roster
from sb3_marl.storage.archive import CheckedZip, CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.upgrades.checkpoints import last_outcome, upgraded, upgraded_progress, upgraded_weights
from sb3_marl.storage.values import Decoder, Encoder, find_unsaved
from sb3_marl.training import additions
from sb3_marl.training.constructors import written_constructors
from sb3_marl.training.model import Model
from sb3_marl.training.rebuilding import NOT_SAVED, Blueprint, is_built_in
from sb3_marl.utils.schedules import storable_schedule
from sb3_marl.utils.validation import check_choice, check_keys, keyword_defaults, listing

_Model = TypeVar("_Model", bound=Model)
#: The ``policy_kwargs`` that a saved optimiser's state only fits while they stay the same.
_OPTIMIZER_OPTIONS = ("optimizer_class", "optimizer_kwargs", "weight_decay")
#: Settings that say where and how a run goes on, so that a subclass's attributes do not follow a change to them.
_NEUTRAL = ("distributed", "seed", "verbose", "tensorboard_log")


class _Contents(NamedTuple):
    """A checkpoint, decoded."""

    roster: Roster
    #: The policy, the settings, and a subclass's own arguments.
    arguments: dict[str, Any]
    given_settings: list[str]
    attributes: dict[str, Any]
    attribute_states: dict[str, Any]
    first_states: dict[str, Any]
    masked_agents: list[AgentID]
    #: None if the file holds only actors.
    progress: dict[str, Any] | None
    extras: dict[str, Any]
    #: In place of extras: the unfinished rollout or the newest replay steps, and the episodes in progress.
    recent: dict[str, Any] | None
    tensors: dict[str, Any]
    same_optimizer: bool
    #: For a rank other than 0: its own running statistics, and whether the file lacks a part of its own.
    statistics: dict[str, Any]
    is_borrowed: bool


def save(model: Model, path: File, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    exclude = _names(exclude)
    include = _names(include)
    excluded_by_class = model._excluded_save_params()
    arguments = _arguments_of(model)
    attributes = model._constructor_call.changed_attributes(model, excluded_by_class)
    states = additions.attribute_states(model)
    for name in exclude:
        check_choice("exclude", name, ["critic", *arguments, *attributes, *states, *excluded_by_class])
    attributes = {name: value for name, value in attributes.items() if name not in exclude}
    for name in include:
        check_choice("include", name, model.extras)

    actors_only = "critic" in exclude or not model.policy.can_train
    data = {
        "algorithm": model.algorithm_name,
        "team": model.roster,
        "masked_agents": [agent for agent in model.agents if agent in model.policy.masked_agents],
        "settings": {name: value for name, value in arguments.items() if name == "policy" or name not in exclude},
        "progress": None if actors_only else model._get_progress(),
        "extras": {name: model._get_buffer_state() for name in include},
        "attribute_states": {name: state for name, state in states.items() if name not in exclude},
        "first_states": model._constructor_call.first_states,
        "unopened_subclass": model._constructor_call.unopened_subclass,
    }
    is_best_model = path in model.collector.best_model_paths
    if not (actors_only or is_best_model or include or set(exclude) & set(model.extras)):
        data["recent"] = model._get_recent_state()
    if is_built_in(type(model)):
        data["attributes"] = attributes
    else:
        data["subclass"] = {
            "module": type(model).__module__,
            "name": type(model).__qualname__,
            "given_settings": model._constructor_call.given_settings,
            "attributes": attributes,
        }
    # Without buffers, a file is rank 0's alone, so that a script may save on that rank only.
    ranks = model.trainer.ranks if include else ALONE
    own = {"progress": data["progress"], "extras": data["extras"]}
    if ranks.rank:
        own["statistics"] = {} if actors_only else running_statistics(model.policy)
    with gathering(ranks, own) as others:
        if model.trainer.ranks.rank == 0:
            _write(model, path, data | others, actors_only)


def _write(model: Model, path: File, data: Mapping[str, Any], actors_only: bool) -> None:
    encoder = Encoder()
    encoded = encoder.encode(data)
    if encoder.unsaved:
        warnings.warn(
            f"A checkpoint holds no code, so it lacks the objects under {sorted(set(encoder.unsaved))}. "
            "Pass them to load() in custom_objects.",
            stacklevel=4,
        )
    tensors = {"policy": model.policy.acting_state()} if actors_only else BaseAlgorithm.get_parameters(model)
    write_archive(path, "checkpoint", encoded, encoder.arrays, tensors)


def load(
    cls: type[_Model],
    path: File,
    env: Any,
    device: th.device | str,
    custom_objects: Mapping[str, Any] | None,
    print_system_info: bool,
    force_reset: bool,
    changes: Mapping[str, Any],
) -> _Model:
    replacements = {**(custom_objects or {}), **changes}
    if not isinstance(replacements.get("policy_kwargs", {}), Mapping):
        raise ValueError(
            f"policy_kwargs must be a dict of the options to change, not {replacements['policy_kwargs']!r}. "
            "Leave it out to keep the saved ones."
        )
    path = checkpoint_for(path, device, replacements)
    if env is None or not is_under_torchrun():
        replacements.setdefault("distributed", False)
    with read_archive(path, "checkpoint") as archive:
        if print_system_info:
            get_system_info()
            print(f"Saved by sb3_marl {archive.data['sb3_marl_version']}")
        unopened_subclass = _reopen_subclass(cls, archive)
        cls = class_to_build(cls, archive.data)
        if "subclass" in archive.data and is_built_in(cls):
            unopened_subclass = additions.unopened_subclass(archive, ["policy", *_argument_names(cls)])
        contents = _read(cls, archive, replacements)
    check_keys(f"{cls.__name__}.load", changes, _argument_names(cls))

    replaced = replacements.keys() & contents.arguments.keys()
    with th.random.fork_rng(devices=[]):  # New networks draw their weights from the global generator.
        actors_only = contents.progress is None
        build = partial(construct, cls, contents.roster, contents.arguments, device, contents.given_settings)
        model = build(actors_only)
        values = {name: value for name, value in contents.attributes.items() if name not in replaced}
        added = additions.Added(values, contents.attribute_states, contents.first_states)
        changed = [replacements[name] for name in replaced if name not in _NEUTRAL]
        if changed:
            added = additions.unaffected(added, build, changed)
    model._constructor_call.unopened_subclass = unopened_subclass
    _restore(model, contents, added, {name: replacements[name] for name in replacements.keys() - replaced})
    if contents.is_borrowed:  # It must not repeat the steps of the rank that it has borrowed from.
        model.collector.saved_env = None
        model.collector.last_obs = None
        model._seed_generators(int(model.rng.integers(2**31)))
    if replacements.get("seed") is not None:
        model.collector.saved_env = None
        model._seed_generators(replacements["seed"])
    if model.seed is None:
        model.collector.seed_offset = model._lifetime_timesteps
    if env is None:
        return model

    venv = model._wrap_env(env)
    difference = model.roster.difference(roster_of(venv))
    if difference is not None and model.policy.reads_entities:
        if contents.extras:
            warnings.warn(
                f"Only the actors carry over to this env, and training starts anew: {difference}.", stacklevel=3
            )
        return _carried_to(venv, model)
    model.set_env(venv, force_reset or venv is not env)
    if model.seed is not None and model.collector.last_obs is None:
        # Reproducible, and yet not a replay of the run's first episodes.
        venv.seed(model._env_seed(model.seed + model._lifetime_timesteps))
    elif model.trainer.ranks.rank and model.collector.last_obs is None and model.collector.saved_env is None:
        venv.seed(int(model.rng.integers(2**31)))
    return model


def construct(
    cls: type[_Model],
    roster: Roster,
    arguments: Mapping[str, Any],
    device: th.device | str,
    given_settings: Iterable[str] = (),
    actors_only: bool = False,
) -> _Model:
    """A model without an env.

    A subclass's constructor gets its own arguments, and the settings that it names or was given at first. The other
    settings travel in the blueprint, because it may fix some of them itself.
    """
    arguments = {**arguments, "device": device}
    settings = {name: value for name, value in arguments.items() if name in cls.SETTINGS}
    library_base = next(base for base in cls.__mro__ if is_built_in(base))
    outermost = written_constructors(cls, library_base)[:1]
    wanted = {*given_settings, *(parameter.name for parameters in outermost for parameter in parameters)}
    # A constructor that names the env and no policy has chosen the policy itself.
    if "env" not in wanted:
        wanted.add("policy")
    parameters = inspect.signature(cls).parameters
    fixed_by_subclass = {*settings, "policy"} - wanted
    passed = {name: value for name, value in arguments.items() if name in parameters and name not in fixed_by_subclass}
    return cls(env=Blueprint(roster, arguments["policy"], settings, actors_only), **passed)


def find_subclass(base: type[_Model], data: Mapping[str, Any]) -> type[_Model] | None:
    """The class that wrote a checkpoint, among the imported subclasses of ``base``. Nothing is imported."""
    saved = data["subclass"]
    named = [cls for cls in _with_subclasses(base) if cls.__qualname__ == saved["name"] and not is_built_in(cls)]
    exact = [cls for cls in named if cls.__module__ == saved["module"]]
    if exact:
        # A notebook cell that runs again leaves the older class behind.
        return base if base in exact else exact[-1]
    # A script is ``__main__`` while it runs, and has its file's name when it is imported.
    moved = {cls for cls in named if cls is base or "__main__" in (cls.__module__, saved["module"])}
    return moved.pop() if len(moved) == 1 else None


def missing_class(data: Mapping[str, Any]) -> str:
    saved = data["subclass"]
    return f"it holds a model of the class {saved['module']}.{saved['name']}, and loading never imports code"


def set_parameters(model: Model, source: File | Mapping[str, Any], exact_match: bool) -> None:
    if isinstance(source, Mapping):
        parameters = copy.deepcopy(dict(source))
    else:
        with read_archive(source, "checkpoint") as archive:
            parameters = archive.tensors()
            agents = Decoder(archive.array).decode(archive.data["team"]).agents
        if agents != model.roster.agents and set(agents) == set(model.roster.agents):
            raise ValueError(
                f"The file's agents come in the order {listing(agents)}, so they would get each other's weights. "
                "List possible_agents in that order."
            )
    before: Any = model.get_parameters()
    try:
        if "policy" in parameters:
            parameters["policy"] = upgraded_weights(parameters["policy"], before["policy"])
            check_fit(parameters["policy"], before["policy"], exact_match)
        BaseAlgorithm.set_parameters(model, parameters, exact_match)
    except (RuntimeError, ValueError, KeyError) as error:
        BaseAlgorithm.set_parameters(model, before)
        raise ValueError(f"The parameters do not fit this model: {error}") from error


def _arguments_of(model: Model) -> dict[str, Any]:
    """The policy, the settings and a subclass's own arguments, with every default written out.

    A later release may then change a default, and still open this file.
    """
    model.check_settings()
    model._follow_learning_rate()
    settings = {name: getattr(model, name) for name in model.SETTINGS if name not in NOT_SAVED} | model._built_from
    settings["policy_kwargs"] = keyword_defaults(model.policy_class) | settings["policy_kwargs"]
    settings["learning_rate"] = storable_schedule("lr_schedule", model.lr_schedule)
    policy_names = {policy_class: name for name, policy_class in model.policy_aliases.items()}
    policy = policy_names.get(model.policy_class, model.policy_class)
    return {"policy": policy, **settings, **model._constructor_call.arguments}


def _argument_names(cls: type[Model]) -> list[str]:
    names = {**cls.SETTINGS, **inspect.signature(cls).parameters}
    return [name for name in names if name not in NOT_SAVED]


def _reopen_subclass(cls: type[_Model], archive: CheckedZip) -> dict[str, Any] | None:
    """If a parent class has saved a subclass's entries again, put them back in place once that class is imported.

    :return: those entries, if it is not.
    """
    data = archive.data
    entries: dict[str, Any] | None = Decoder(archive.array).decode(data.get("unopened_subclass"))
    if entries is None or find_subclass(cls, entries) is None:
        return entries
    data.update(entries, settings=entries["settings"] | data["settings"])
    return None


def class_to_build(cls: type[_Model], data: Mapping[str, Any]) -> type[_Model]:
    subclass = find_subclass(cls, data) if "subclass" in data else None
    if subclass is not None:
        return subclass
    if data["algorithm"] != cls.algorithm_name:
        name = data["subclass"]["name"] if "subclass" in data else data["algorithm"]
        raise CheckpointError(
            f"it holds a {name} model, and not a {cls.algorithm_name} one. "
            f"Use {name}.load, or sb3_marl.load for any algorithm"
        )
    if "subclass" in data and is_built_in(cls):
        warnings.warn(
            f"This checkpoint opens as a plain {cls.__name__}: {missing_class(data)}. Import that class first.",
            stacklevel=4,
        )
    return cls


def _read(cls: type[Model], archive: CheckedZip, replacements: Mapping[str, Any]) -> _Contents:
    data = archive.data
    decoder = Decoder(archive.array, replacements, cls._class_bases)
    policy = replacements.get("policy") or decoder.decode(data["settings"].get("policy", "MlpPolicy"), "policy")
    policy_class = cls.policy_aliases.get(policy) if isinstance(policy, str) else policy
    policy_options = keyword_defaults(policy_class) if isinstance(policy_class, type) else {}
    saved = upgraded(data["settings"], cls.SETTINGS, policy_options)
    arguments: dict[str, Any] = {"policy": policy}
    for name in _argument_names(cls):
        if name == "policy_kwargs" and name in replacements:
            kept = {key: value for key, value in saved.get(name, {}).items() if key not in replacements[name]}
            arguments[name] = decoder.decode(kept, name) | dict(replacements[name])
        elif name in replacements:
            arguments[name] = replacements[name]
        elif name in saved:
            arguments[name] = decoder.decode(saved[name], name)

    # A setting that was left at a default which depends on a changed one follows that change.
    defaults = {name: entry.default for name, entry in cls.SETTINGS.items()}
    old_defaults = cls._dependent_defaults(defaults | saved)
    for name, default in cls._dependent_defaults(defaults | arguments).items():
        if name not in replacements and saved.get(name) == old_defaults[name]:
            arguments[name] = default

    # Without its noise a model can still predict, so only ``learn`` refuses that.
    unsaved = find_unsaved({name: value for name, value in arguments.items() if name != "action_noise"})
    if unsaved is not None:
        raise CheckpointError(
            f"its {unsaved[0]} was {unsaved[1].description}, which a checkpoint cannot hold. "
            f"Pass custom_objects={{{unsaved[0]!r}: ...}}"
        )
    old_options = saved.get("policy_kwargs", {})
    new_options = Encoder().encode(arguments.get("policy_kwargs", {}))
    # A class that opens in place of its subclass takes nothing of what that has added.
    opens_as_parent = is_built_in(cls) and "subclass" in data
    subclass = {} if opens_as_parent else data.get("subclass", {})
    rank = Ranks.of_this_process().rank if arguments.get("distributed") else 0
    part, is_borrowed = own_part(data, rank)
    progress = decoder.decode(part["progress"])
    extras = decoder.decode(part["extras"])
    roster = decoder.decode(data["team"])
    if archive.version == 1 and progress is not None:
        progress = upgraded_progress(progress)
        if extras.get("rollout_buffer", {}).get("buffer") is not None:
            extras["rollout_buffer"]["buffer"]["last_outcome"] = last_outcome(progress, roster)
    return _Contents(
        roster=roster,
        arguments=arguments,
        given_settings=list(subclass.get("given_settings", [])),
        attributes=dict(decoder.decode(subclass.get("attributes", data.get("attributes", {})))),
        attribute_states={} if opens_as_parent else dict(decoder.decode(data.get("attribute_states", {}))),
        first_states=dict(decoder.decode(data.get("first_states", {}))),
        masked_agents=decoder.decode(data.get("masked_agents", [])),
        progress=progress,
        extras=extras,
        recent=decoder.decode(part.get("recent")),
        tensors=archive.tensors(),
        same_optimizer=all(old_options.get(key) == new_options.get(key) for key in _OPTIMIZER_OPTIONS),
        statistics=decoder.decode(part.get("statistics", {})),
        is_borrowed=is_borrowed,
    )


def _restore(model: Model, contents: _Contents, added: additions.Added, given: Mapping[str, Any]) -> None:
    """:param given: the user's replacements for attributes."""
    try:
        tensors = contents.tensors
        if not contents.same_optimizer:
            tensors = model.get_parameters() | {"policy": tensors["policy"]}
        model.set_parameters(tensors)
        set_running_statistics(model.policy, contents.statistics)
        model.policy.masked_agents.update(contents.masked_agents)
        if contents.progress is None:
            model._warm_start()
        else:
            model._set_progress(contents.progress)
        for state in contents.extras.values():
            model._set_buffer_state(state)
        if contents.recent is not None:
            model._set_recent_state(contents.recent)
            model._has_recent_steps = True
        additions.restore(model, added, given)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"The checkpoint's contents do not match its settings. {error}") from error


def _carried_to(venv: VecEnv, source: _Model) -> _Model:
    """A new model for another number of agents or entities, with the actors of ``source``."""
    seed = int(source.rng.integers(2**31))
    call = source._constructor_call
    build = partial(construct, type(source), roster_of(venv), _arguments_of(source), source.device, call.given_settings)
    attributes = call.changed_attributes(source, source._excluded_save_params())
    added = additions.Added(attributes, additions.attribute_states(source), call.first_states)
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        model = build()
        added = additions.unaffected(added, build, ())
    model._constructor_call.unopened_subclass = call.unopened_subclass
    model._seed_generators(seed)
    model.set_env(venv)
    if model.seed is not None:
        venv.seed(model._env_seed(seed))
    carry_actors(source.policy, model.policy)
    model._warm_start()
    additions.restore(model, added, {})
    return model


def _with_subclasses(cls: type[_Model]) -> Iterator[type[_Model]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _names(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
