"""Reads YAML as people type it, within limits, and as plain data only."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sb3_marl.utils.text import shortened
from sb3_marl.utils.typed_text import PASTED_CHARACTERS, check_commas, decode_text

MAX_BYTES = 2**20
MAX_NESTING = 32
#: Counted with aliases expanded, because a few lines of them can stand for billions of values.
MAX_VALUES = 100_000
TAG = "tag:yaml.org,2002:"

#: One of these comes before each value of a list or a mapping.
_SEPARATOR = re.compile(r"[,\[{]|[-:]\s")
_INDENT_OR_TAB = re.compile(r"(?m)(^[ \t]++(?=[^\s#]))|\t")
#: How a token changes the depth of brackets, and that of indented blocks.
_BRACKETS = {
    yaml.FlowSequenceStartToken: 1,
    yaml.FlowMappingStartToken: 1,
    yaml.FlowSequenceEndToken: -1,
    yaml.FlowMappingEndToken: -1,
}
_BLOCKS = {yaml.BlockSequenceStartToken: 1, yaml.BlockMappingStartToken: 1, yaml.BlockEndToken: -1}

_DIGITS = r"\d+(?:_\d+)*"
#: YAML 1.1 reads ``1e-3`` as text, ``010`` as 8 and ``1:30`` as 90. These patterns read values as people mean them.
#: Each comes with its tag, and the characters that it can start with.
PLAIN_VALUES = [
    (TAG + name, re.compile(rf"^(?:{pattern})$", re.ASCII), list(first))
    for name, pattern, first in (
        ("int", rf"[-+]?{_DIGITS}", "-+0123456789"),
        ("float", rf"[-+]?(?:{_DIGITS}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", "-+0123456789."),
        ("float", r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)", "-+."),
        ("null", "None", "N"),
    )
]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag[len(TAG) :] not in ("int", "float", "timestamp")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


for _resolver in PLAIN_VALUES:
    _Loader.add_implicit_resolver(*_resolver)
_Loader.add_constructor(TAG + "int", lambda loader, node: int(loader.construct_scalar(node)))  # type: ignore[arg-type]
# RL Zoo's own files have these two tags.
_Loader.add_constructor(TAG + "python/tuple", lambda loader, node: loader.construct_sequence(node, deep=True))  # type: ignore[arg-type]
_Loader.add_constructor(
    TAG + "python/object/apply:collections.OrderedDict",
    lambda loader, node: dict(*loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)


def read_yaml(path: str | Path) -> Any:
    return parse_yaml(_read_text(path), str(path))


def reused_keys(path: str | Path) -> set[str]:
    """The top-level keys whose values an alias uses elsewhere. The file must have passed ``read_yaml``."""
    root = yaml.compose(_tidied(_read_text(path)), _Loader)
    assert isinstance(root, yaml.MappingNode)
    n_uses = Counter(_expanded_nodes(root))
    return {str(key.value) for key, value in root.value if n_uses[value] > 1}


def _read_text(path: str | Path) -> str:
    with open(path, "rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"Cannot read {path}: it is larger than the limit of {MAX_BYTES // 2**20} MiB for settings.")
    try:
        return decode_text(raw)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}.") from None


def parse_yaml(text: str, source: str) -> Any:
    try:
        check_separators(text)
        loader = _Loader(_tidied(text))
        root = loader.get_single_node()
        if root is None:
            return None
        for node in _expanded_nodes(root):
            if isinstance(node, yaml.MappingNode):
                _check_keys(node)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = shortened(" ".join(filter(None, (error.context, error.problem))), 300)
        hint = ""
        if "constructor for the tag" in problem:
            hint = " Only plain values are read, not Python objects."
        elif "\\t" in problem:
            hint = " Indent with spaces, not tabs."
        raise ValueError(f"Cannot read {source}{line}: {problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise ValueError(
            f"Cannot read {source}, line {line_number}: it holds the control character {chr(error.character)!r}. "
            "Save it as plain text in UTF-8."
        ) from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot read {source}: {shortened(error, 300)}.") from None


def check_separators(text: str) -> None:
    """Refuse too many values before parsing them, which would take seconds."""
    if len(_SEPARATOR.findall(text)) > MAX_VALUES:
        raise ValueError(f"it holds more than the limit of {MAX_VALUES:,} values")


def _tidied(text: str) -> str:
    """Replace tabs and pasted characters outside of quotes. Refuse deep nesting, and numbers with commas in them."""
    text = text.rstrip("\x1a")  # Windows' copy command ends a file with this character.
    # One character replaces one, so a position means the same in both texts. Tabs that indent stay, and are refused.
    tidied = _INDENT_OR_TAB.sub(lambda match: match[1] or " ", text.translate(PASTED_CHARACTERS))
    characters = list(tidied)
    n_brackets = 0
    n_blocks = 0
    for token in yaml.scan(tidied, _Loader):
        n_brackets += _BRACKETS.get(type(token), 0)
        n_blocks += _BLOCKS.get(type(token), 0)
        if n_brackets + n_blocks > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        start: Any = token.start_mark  # The stubs allow None, which the scanner never gives.
        end: Any = token.end_mark
        span = slice(start.index, end.index)
        if isinstance(token, yaml.ScalarToken) and not token.plain:
            # A block of text takes in the blank lines after it, where a tab would be refused.
            content = tidied[span].rstrip()
            last_line_end = tidied[span].find("\n", len(content))
            span = span if last_line_end < 0 else slice(span.start, span.start + last_line_end)
            characters[span] = text[span]
        elif isinstance(token, yaml.ScalarToken) and n_brackets:  # A comma only separates values within brackets.
            try:
                check_commas(tidied, span.start)
            except ValueError as error:
                raise yaml.MarkedYAMLError(problem=str(error), problem_mark=start) from None
    return "".join(characters)


def _expanded_nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    """Walk the document breadth first, within the limits. A node comes once more for every alias of it."""
    level = [root]
    n_values = 0
    n_characters = 0
    for _ in range(MAX_NESTING + 1):
        children: list[yaml.Node] = []
        for node in level:
            yield node
            if isinstance(node, yaml.MappingNode):
                children += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                children += node.value
            else:
                n_characters += len(node.value)
            if n_values + len(children) > MAX_VALUES:
                raise ValueError(f"with its aliases expanded, it holds more than the limit of {MAX_VALUES:,} values")
        if n_characters > MAX_BYTES:
            raise ValueError(f"with its aliases expanded, it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        n_values += len(children)
        level = children
    if level:
        raise ValueError(f"with its aliases expanded, it is nested deeper than the limit of {MAX_NESTING} levels")


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != TAG + "merge":
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} sets {key.value!r} a second time. Keep one")
            seen.add(key.value)
