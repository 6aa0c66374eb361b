"""Takes the paths of the user's machine out of what is published."""

import os
import re
from collections.abc import Collection
from pathlib import PureWindowsPath
from typing import Any

PLACEHOLDER = "PATH"
#: From the start of an absolute path or a URL to the end of the text, since a path may hold spaces.
_PATH = re.compile(r"(?<![\w./\\])(?:/+[^/]+/|~[/\\]|[A-Za-z]:[/\\]|\\\\).*", re.DOTALL)


def without_paths(value: Any, agents: Collection[object] = ()) -> Any:
    """Plain values, in which ``/home/me/prices.csv`` has become ``PATH/prices.csv``, and a folder ``PATH``.

    :param agents: these ids stay, even if they look like paths.
    """
    if isinstance(value, dict):
        return {without_paths(key, agents): without_paths(item, agents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(without_paths(item, agents) for item in value)
    if not isinstance(value, str) or value in agents:
        return value
    if os.path.isabs(value) and len(value) > 1 and os.path.exists(value):  # Such as /data, which has only one part.
        return _stand_in(value)
    return _PATH.sub(lambda match: _stand_in(match[0]), value)


def _stand_in(text: str) -> str:
    path = PureWindowsPath(text)  # This kind knows both separators.
    is_file = re.fullmatch(r"[\w.-]+\.\w{1,8}", path.name) and not os.path.isdir(text)
    return f"{PLACEHOLDER}/{path.name}" if is_file else PLACEHOLDER
