"""Turns settings, as YAML and the command line spell them, into an algorithm's arguments. Internal."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch as th
import yaml
from stable_baselines3.common.utils import LinearSchedule

from sb3_marl import buffers
from sb3_marl.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from sb3_marl.tasks import ConnectFourLines, SpreadDistances
from sb3_marl.utils.text import shortened
from sb3_marl.utils.typed_text import COMMA_RUN, HOW_TO_WRITE_NUMBERS, PASTED_CHARACTERS, check_commas
from sb3_marl.utils.validation import check_choice, check_keys, check_number, keyword_defaults, suggest
from sb3_marl.utils.yaml_reader import MAX_BYTES, check_separators, parse_yaml

#: Settings of a run, as opposed to arguments of its algorithm.
RUN_KEYS = ("policy", "n_timesteps", "n_envs", "n_workers", "env_kwargs")
#: RL Zoo's way to set the noise.
NOISE_KEYS = ("noise_type", "noise_std")

#: No setting is text that starts like a container or a number.
_QUOTED_VALUE = re.compile(r"\s*(dict\(|[(\[{]|[-\N{MINUS SIGN}]?\.?\d)")
#: The closing quote is optional, so that a text full of open quotes is still scanned only once.
_PYTHON_STRING = re.compile(r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)""")
_LOOKS_LIKE_NO_TEXT = re.compile(r"[-+]?\.?\d[\d.,_]*+(e[-+]?\d+)?|true|false|none|null", re.IGNORECASE)
#: Beside the learning rates, these may be written as ``lin_0.1``, or with a start and an end.
_SCHEDULED = ("clip_range", "clip_range_vf", "boltzmann_temperature", "ent_coef", "anchor_coef", "novelty_coef")
_NOISES: dict[str, type] = {
    "gaussian": GaussianNoise,
    "normal": GaussianNoise,
    "ornstein-uhlenbeck": OrnsteinUhlenbeckNoise,
    "ou": OrnsteinUhlenbeckNoise,
}
#: The only classes that text can name, by the argument that takes them.
_CLASSES: dict[str, dict[str, type]] = {
    "activation_fn": {name: getattr(th.nn, name) for name in th.nn.modules.activation.__all__},
    "features_extractor_class": {"ConnectFourLines": ConnectFourLines, "SpreadDistances": SpreadDistances},
    "optimizer_class": {name: cls for name, cls in vars(th.optim).items() if isinstance(cls, type)},
    "replay_buffer_class": {name: getattr(buffers, name) for name in buffers.__all__},
}


def parse_value(text: str) -> Any:
    """A value in Python's notation, RL Zoo's ``dict(...)`` included, or else in YAML's. Nothing is evaluated."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"A setting is longer than the limit of {MAX_BYTES:,} characters.")
    source = shortened(repr(text))
    try:
        check_separators(text)
        tidied = _tidied(text)
    except ValueError as error:
        raise ValueError(f"Cannot read {source}: {error}.") from None
    try:
        tree = ast.parse(tidied.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return parse_yaml(text, source)
    if not isinstance(tree, ast.Call | ast.Tuple | ast.List | ast.Dict | ast.Constant):
        return parse_yaml(text, source)
    try:
        return _literal(tree)
    except RecursionError:
        raise ValueError(f"Cannot read {source}: it is nested too deeply.") from None


def _tidied(text: str) -> str:
    """Outside of quotes, replace pasted characters and refuse numbers with commas in them."""
    parts = _PYTHON_STRING.split(text)
    for index in range(0, len(parts), 2):  # The odd ones are the strings.
        parts[index] = parts[index].translate(PASTED_CHARACTERS)
        for run in COMMA_RUN.finditer(parts[index]):
            check_commas(parts[index], run.start())
    return "".join(parts)


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.List() | ast.Tuple():
            return [_literal(item) for item in node.elts]
        case ast.Dict() if all(isinstance(key, ast.Constant | ast.Name) for key in node.keys):
            return {_literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True) if key}
        case ast.Call(func=ast.Name(id="dict"), args=[]) if all(keyword.arg for keyword in node.keywords):
            return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    text = ast.unparse(node)
    source = shortened(repr(text))
    if not isinstance(node, ast.Name | ast.Attribute | ast.BinOp) or "(" in text:
        raise ValueError(f"Cannot read {source}: settings are plain values, and no code is run.")
    return parse_yaml(text.replace(" - ", "-"), source)


def plain_settings(settings: object, source: str) -> dict[str, Any]:
    """Check that this is a block of settings, and read quoted numbers and the Python that RL Zoo puts in strings."""
    if not isinstance(settings, Mapping):
        found = shortened(repr(settings))
        raise ValueError(f"{source} must hold lines of 'setting: value', with a space after the colon, not {found}.")
    plain = dict(settings)
    for key, value in settings.items():
        if isinstance(value, str) and _QUOTED_VALUE.match(value):
            try:
                plain[key] = parse_value(value)
            except ValueError as error:
                raise ValueError(f"{shortened(key)} in {source}: {error}") from None
    if any(key in plain for key in NOISE_KEYS):
        if "action_noise" in plain or "noise_std" not in plain:
            raise ValueError(f"{source} must set the noise either as action_noise, or as noise_type with noise_std.")
        kind = plain.pop("noise_type", "normal")
        # RL Zoo builds SB3's process, whose step is 0.01.
        step = {"dt": 0.01} if _NOISES.get(str(kind).lower()) is OrnsteinUhlenbeckNoise else {}
        plain["action_noise"] = {"type": kind, "sigma": plain.pop("noise_std"), **step}
    return plain


def warn_of_quoted_values(settings: Mapping[str, Any]) -> None:
    """Text within ``env_kwargs`` and its like stays text, since a level may well be called "08". It may be a slip."""
    for key, value in settings.items():
        if not str(key).endswith("_kwargs"):
            continue
        for name, text in _texts_within(key, value):
            if _LOOKS_LIKE_NO_TEXT.fullmatch(text):
                fix = HOW_TO_WRITE_NUMBERS if "," in text else "If it is not meant as text, take away its quotes"
                warnings.warn(f"{shortened(name)} is passed on as the text {shortened(text)!r}. {fix}.", stacklevel=2)
                break


def _texts_within(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts_within(f"{name}.{shortened(key)}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_within(name, item)


def overlaid(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with these changes. ``env_kwargs`` and its like are changed key by key."""
    result = dict(settings)
    for key, value in changes.items():
        merges = str(key).endswith("_kwargs") and isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = result[key] | value if merges else value
    return result


def with_changes(settings: Mapping[str, Any], written: Any, source: str) -> dict[str, Any]:
    """Apply settings as a user wrote them. ``env_kwargs.N`` stands for ``N`` within ``env_kwargs``."""
    result = dict(settings)
    changes = plain_settings(written, source)
    warn_of_quoted_values(changes)
    noise = settings.get("action_noise")
    if "noise_std" in written and "noise_type" not in written and isinstance(noise, dict) and "type" in noise:
        changes["action_noise"] = noise | {"sigma": changes["action_noise"]["sigma"]}
    for key, value in changes.items():
        outer, _, inner = str(key).partition("_kwargs.")
        result = overlaid(result, {f"{outer}_kwargs": {inner: value}} if inner else {key: value})
    return result


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def fingerprint(names: list[Any], settings: Mapping[str, Any]) -> str:
    """A text that is equal for equal settings, in whatever order they are written. An empty dict counts as left out."""
    return yaml.dump([names, {key: value for key, value in settings.items() if value != {}}], Dumper=_Dumper)


def setting_label(key: str, value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"{str(key).rpartition('.')[2]}={text}"


def algorithm_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _argument(key, value) for key, value in settings.items() if key not in RUN_KEYS}


def _argument(key: str, value: object) -> object:
    if key.endswith("learning_rate") or key in _SCHEDULED:
        return _schedule(key, value)
    if key == "action_noise":
        return _noise(value)
    if key == "policy_kwargs" and isinstance(value, Mapping):
        return {name: _argument(str(name), item) for name, item in value.items()}
    if key in _CLASSES and isinstance(value, str):
        by_name = {name.lower(): cls for name, cls in _CLASSES[key].items()}
        name = value.rpartition(".")[2].lower()
        if name not in by_name:
            raise ValueError(f"{key} cannot be {value!r}. {suggest(name, _CLASSES[key])}")
        return by_name[name]
    return value


def _schedule(key: str, value: object) -> object:
    if isinstance(value, str) and value.startswith("lin_"):
        value = {"start": parse_value(value.removeprefix("lin_"))}
    if not isinstance(value, Mapping):
        return value
    check_keys(key, value, ("start", "end"))
    start = check_number(f"{key}'s start", value.get("start"))
    end = check_number(f"{key}'s end", value.get("end", 0))
    return LinearSchedule(start, end, end_fraction=1.0)


def _noise(value: object) -> object:
    if not isinstance(value, Mapping):
        if value is not None:
            raise ValueError(f"action_noise must look like {{type: gaussian, sigma: 0.2}}, or be null, not {value!r}.")
        return None
    if all(isinstance(item, Mapping | None) for item in value.values()):
        return {pattern: _noise(item) for pattern, item in value.items()}
    arguments = dict(value)
    kind = str(arguments.pop("type", "gaussian")).lower()
    check_choice("The type of action_noise", kind, _NOISES)
    check_keys(f"{kind} noise", arguments, keyword_defaults(_NOISES[kind]))
    return _NOISES[kind](**arguments)
