"""Reads YAML as people type it, within limits, and as plain data only."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_NESTING = 32
#: Counted with aliases expanded, because a few lines of them can stand for billions of values.
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads ``1e-3`` as text, ``010`` as 8 and ``1:30`` as 90. This reads numbers as people mean them."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag[len(_TAG) :] not in ("int", "float", "timestamp")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner runs ahead of the composer, and slows down with every bracket that is open.
        if self.flow_level > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        super().fetch_flow_collection_start(token_class)


_DIGITS = r"\d+(?:_\d+)*"
for _name, _pattern, _first in (
    ("int", rf"[-+]?{_DIGITS}", "-+0123456789"),
    ("float", rf"[-+]?(?:(?:{_DIGITS}\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF))", "-+0123456789."),
    ("null", "None", "N"),
):
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"^(?:{_pattern})$", re.ASCII), list(_first))
_Loader.add_constructor(_TAG + "int", lambda loader, node: int(loader.construct_scalar(node)))  # type: ignore[arg-type]
# RL Zoo's own files have these two tags.
_Loader.add_constructor(_TAG + "python/tuple", lambda loader, node: loader.construct_sequence(node, deep=True))  # type: ignore[arg-type]
_Loader.add_constructor(
    _TAG + "python/object/apply:collections.OrderedDict",
    lambda loader, node: dict(*loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)


def read_yaml(path: str | Path) -> Any:
    with open(path, "rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"Cannot read {path}: it is larger than the limit of {MAX_BYTES // 2**20} MiB for settings.")
    return parse_yaml(_decode(raw), str(path))


def parse_yaml(text: str, source: str) -> Any:
    # Text that is copied from a web page or a word processor brings these along.
    text = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    text = re.sub(r"(?m)(?<=:)\t+|[ \t]+(?=\r?$|#)", " ", text) if "\t" in text else text
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        hint = " Only plain values are read, not Python objects." if "constructor for the tag" in problem else hint
        raise ValueError(f"Cannot read {source}{line}: {problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"Cannot read {source}: {error}.") from None


def _decode(raw: bytes) -> str:
    """UTF-8, or what Windows editors and shells write."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _check_nodes(root: yaml.Node) -> None:
    level, count = [root], 0
    for _ in range(MAX_NESTING + 1):
        children: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                _check_keys(node)
                children += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                children += node.value
            if count + len(children) > MAX_VALUES:
                raise ValueError(f"with its aliases expanded, it holds more than the limit of {MAX_VALUES:,} values")
        level, count = children, count + len(children)
    if level:
        raise ValueError(f"with its aliases expanded, it is nested deeper than the limit of {MAX_NESTING} levels")


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time. Keep one")
            seen.add(key.value)
