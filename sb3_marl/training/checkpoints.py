"""Saves and loads models.

A checkpoint holds the agents, the settings, each part's progress, and the tensors. ``load`` calls the class's real
constructor with a ``Blueprint`` in place of the env, and then fills in the rest.
"""

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_system_info

from sb3_marl.backends.distributed.files import (
    checkpoint_for,
    gathering,
    own_part,
    running_statistics,
    set_running_statistics,
)
from sb3_marl.backends.distributed.ranks import ALONE, Ranks, is_under_torchrun
from sb3_marl.buffers import ReplayBuffer
from sb3_marl.datasets.demonstrations import Demonstrations
from sb3_marl.diagnostics.limits import check_cost_limits, limits_among
from sb3_marl.envs.names import saved_name
from sb3_marl.policies.agent_weights import check_fit
from sb3_marl.policies.base import MultiAgentPolicy
from sb3_marl.spaces.roster import Roster
from sb3_marl.storage.archive import CheckpointError, File, read_archive, write_archive
from sb3_marl.storage.upgrades.checkpoints import upgrade_checkpoint, upgrade_steps, upgraded, upgraded_weights
from sb3_marl.storage.values import Decoder, Encoder, find_unsaved
from sb3_marl.training.model import Blueprint, Model
from sb3_marl.training.subclasses import unopened
from sb3_marl.training.subclasses.additions import NOT_SAVED, unaffected
from sb3_marl.training.subclasses.classes import class_to_build, is_built_in
from sb3_marl.training.subclasses.constructors import written_constructors
from sb3_marl.utils.validation import check_choice, check_keys, listing

_Model = TypeVar("_Model", bound=Model)
#: The ``policy_kwargs`` that a saved optimiser's state only fits while they stay the same.
_OPTIMIZER_OPTIONS = ("optimizer_class", "optimizer_kwargs", "weight_decay")
#: Settings that say where and how a run goes on, so that a subclass's attributes do not follow a change to them.
_NEUTRAL = ("distributed", "seed", "verbose", "tensorboard_log")
#: What a class among the saved settings must derive from, by setting.
_CLASS_BASES = {"policy": MultiAgentPolicy, "replay_buffer_class": ReplayBuffer}
_COMMON_ENTRIES = ("team", "masked_agents", "attributes", "first_checksums")
_ENTRIES_OF_EACH_RANK = ("progress", "extras", "recent", "statistics")


def save(model: Model, path: File, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    exclude = as_names(exclude)
    include = as_names(include)
    arguments = model.saved_settings() | model.additions.arguments
    attributes = model.additions.states()
    for name in exclude:
        check_choice("exclude", name, ["critic", *arguments, *attributes, *model._excluded_save_params()])
    for name in include:
        check_choice("include", name, model.extras)

    actors_only = "critic" in exclude or not model.policy.can_train
    is_best_model = path in model.trainer.best_model_paths
    with_recent_steps = not (actors_only or is_best_model or include or set(exclude) & set(model.extras))
    own = model.run_state(include, actors_only, with_recent_steps)
    own["statistics"] = running_statistics(model.policy) if model.trainer.ranks.rank and not actors_only else {}
    data = {
        "algorithm": model.algorithm_name,
        "env_name": model.env_name,
        "team": model.roster,
        "masked_agents": [agent for agent in model.agents if agent in model.policy.masked_agents],
        "settings": {name: value for name, value in arguments.items() if name == "policy" or name not in exclude},
        "attributes": {name: state for name, state in attributes.items() if name not in exclude},
        "first_checksums": model.additions.first_checksums,
        "unopened_subclass": model.additions.unopened_subclass,
    }
    cls = type(model)
    if not is_built_in(cls):
        given = model.additions.given_settings
        data["subclass"] = {"module": cls.__module__, "name": cls.__qualname__, "given_settings": given}
    # Without buffers, a file is rank 0's alone, so that a script may save on that rank only.
    with gathering(model.trainer.ranks if include else ALONE, own) as others:
        if model.trainer.ranks.rank == 0:
            _write(model, path, data | own | others, actors_only)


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
        if archive.version == 1:
            upgrade_checkpoint(archive.data)
        unopened_subclass = unopened.put_back(cls, archive)
        cls = class_to_build(cls, archive.data)
        if "subclass" in archive.data and is_built_in(cls):
            unopened_subclass = unopened.set_aside(archive, ["policy", *_argument_names(cls)])
        decoder = Decoder(archive.array, replacements, _CLASS_BASES)
        arguments, same_optimizer = _read_arguments(cls, archive.data["settings"], decoder, replacements)
        part, is_borrowed = own_part(archive.data, Ranks.of_this_process().rank if arguments.get("distributed") else 0)
        saved = {name: decoder.decode(archive.data[name]) for name in _COMMON_ENTRIES}
        saved |= {name: decoder.decode(part[name]) for name in _ENTRIES_OF_EACH_RANK}
        if archive.version == 1:
            upgrade_steps(saved, archive.data["settings"])
        given_settings = archive.data.get("subclass", {}).get("given_settings", ())
        env_name = saved_name(archive.data)
        tensors = archive.tensors()
    check_keys(f"{cls.__name__}.load", changes, _argument_names(cls))

    # Limits that come along with an env name that env's agents, which may be others than the saved ones.
    has_limits_for_env = env is not None and "cost_limits" in replacements
    if has_limits_for_env:
        arguments["cost_limits"] = limits_among(replacements["cost_limits"], saved["team"].agents)

    replaced = replacements.keys() & arguments.keys()
    build = partial(construct, cls, saved["team"], arguments, device, given_settings)
    with th.random.fork_rng(devices=[]):  # New networks draw their weights from the global generator.
        model = build(actors_only=saved["progress"] is None)
        attributes = {n: s for n, s in saved["attributes"].items() if n not in replaced or s["kind"] != "value"}
        changed = [replacements[name] for name in replaced if name not in _NEUTRAL]
        if changed:
            attributes = unaffected(attributes, saved["first_checksums"], build, changed)
    model.additions.unopened_subclass = unopened_subclass
    model.env_name = env_name
    try:
        parameters: Any = tensors if same_optimizer else model.get_parameters() | {"policy": tensors["policy"]}
        model.set_parameters(parameters)
        set_running_statistics(model.policy, saved["statistics"])
        model.policy.masked_agents.update(saved["masked_agents"])
        model.load_run_state(saved)
        model.additions.restore(attributes, {name: replacements[name] for name in replacements.keys() - replaced})
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"The checkpoint's contents do not match its settings. {error}") from error

    if is_borrowed:  # It must not repeat the steps of the rank that it has borrowed from.
        model.collector.forget_episodes()
        model.seed_generators(model.trainer.draw_seed())
    if replacements.get("seed") is not None:
        model.collector.saved_env = None
        model.seed_generators(replacements["seed"])
    if isinstance(env, Demonstrations):
        model.set_env(env)
        env = None
    model.finish_loading(env, force_reset)
    if has_limits_for_env:
        model.cost_limits = check_cost_limits("cost_limits", replacements["cost_limits"])
        model._follow_cost_limits()
    return model


def construct(
    cls: type[_Model],
    roster: Roster,
    arguments: Mapping[str, Any],
    device: th.device | str,
    given_settings: Iterable[str] = (),
    actors_only: bool = False,
) -> _Model:
    """A model without an env."""
    return cls(**constructor_arguments(cls, roster, arguments, device, given_settings, actors_only))


def constructor_arguments(
    cls: type[Model],
    roster: Roster,
    arguments: Mapping[str, Any],
    device: th.device | str,
    given_settings: Iterable[str],
    actors_only: bool,
) -> dict[str, Any]:
    """What ``construct`` passes to the class.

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
    return {"env": Blueprint(roster, arguments["policy"], settings, actors_only), **passed}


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


def _argument_names(cls: type[Model]) -> list[str]:
    names = {**cls.SETTINGS, **inspect.signature(cls).parameters}
    return [name for name in names if name not in NOT_SAVED]


def _read_arguments(
    cls: type[Model], settings: Mapping[str, Any], decoder: Decoder, replacements: Mapping[str, Any]
) -> tuple[dict[str, Any], bool]:
    """The policy, the settings and a subclass's own arguments, and whether the saved optimisers' states fit those.

    :param settings: as the file has them, still encoded.
    """
    policy = replacements.get("policy") or decoder.decode(settings.get("policy", "MlpPolicy"), "policy")
    policy_class: Any = cls.policy_aliases.get(policy) if isinstance(policy, str) else policy
    policy_options = policy_class.option_defaults() if hasattr(policy_class, "option_defaults") else {}
    saved = upgraded(settings, cls.SETTINGS, policy_options)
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
    old_defaults = cls.defaults_given(saved)
    for name, default in cls.defaults_given(arguments).items():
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
    return arguments, all(old_options.get(key) == new_options.get(key) for key in _OPTIMIZER_OPTIONS)


def as_names(names: Iterable[str] | None) -> list[str]:
    """``exclude`` or ``include``, which may be one bare name."""
    return [names] if isinstance(names, str) else list(names or ())
