"""Writes the folder of an exported team, all at once, and never over anything but an earlier export."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import mkdtemp

from sb3_marl.runtime import DESCRIPTION, read_description
from sb3_marl.utils.files import write_file
from sb3_marl.utils.validation import listing

RUNTIME = "runtime.py"
README = "README.md"
README_TEXT = """\
# An exported team

This folder was written by sb3_marl's `export_team`. It runs on Python 3.11 or later, after
`pip install numpy onnxruntime`. From within the folder:

```python
from runtime import load

team = load(".")
state = None  # At the start of each episode.
actions, state = team.predict(observations, state, deterministic=True)
```

`observations` is `{agent: observation}` for any of `team.agents`, in the env's own units, and `actions` is
`{agent: action}`. For a Gymnasium env, both are bare values. Pass masks from the env's `info` as
`action_masks={agent: mask}`. Where sb3_marl is installed, `from sb3_marl.runtime import load` does the same.

If the agents exchange messages, `predict` lets those in the call hear each other. To run each on a machine of its
own, send what `team.speak(agent, observation, state=state)` returns to the others, and pass what arrives to
`action, state = team.act(agent, observation, {sender: message}, state)`.

| File | Holds |
|---|---|
| `team.json` | The agents, their spaces, and which network serves whom |
| `actor_*.onnx` | One network each, from raw observations to means, logits or Q-values |
| `runtime.py` | Checks the inputs, runs the networks, and chooses the actions |

Keep other files elsewhere: a new export replaces this folder, and is refused if it holds anything else.
"""


def check_replaceable(folder: Path) -> None:
    """Refuse a path that holds anything but an export, since all of it would be lost."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, and a team is a folder. Choose another path.")
    own = _files_of_export(folder)
    # A folder may only be Python's cache of the runtime.
    cache = folder / "__pycache__"
    others = [path for path in folder.iterdir() if not (path.is_file() and path.name in own) and path != cache]
    if cache.exists():
        others += [path for path in cache.iterdir() if not (own and path.match("runtime.*.pyc"))]
    if others:
        names = sorted(str(path.relative_to(folder)) for path in others)
        raise FileExistsError(
            f"{folder} holds {listing(names)}, which export_team cannot tell to be its own, and so will not replace. "
            "Choose a new or an empty folder."
        )
    if folder == Path.cwd().resolve():
        raise ValueError("An export replaces its folder, so that cannot be the working folder. Name one within it.")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write beside the folder, and swap the two on success. Any failure leaves an earlier export as it was."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(mkdtemp(prefix=f".{folder.name[:64]}.", suffix=".partial", dir=folder.parent))
    new = scratch / "new"
    old = scratch / "old"
    try:
        for name, contents in files.items():
            write_file(new / name, contents)
        check_replaceable(folder)
        if folder.exists():
            shutil.copymode(folder, new)
            os.rename(folder, old)
        os.rename(new, folder)
    finally:
        if old.exists() and new.exists():
            os.rename(old, folder)
        shutil.rmtree(scratch, ignore_errors=True)


def _files_of_export(folder: Path) -> set[str]:
    """The names that the folder's own description accounts for."""
    try:
        networks = read_description(folder)["networks"].values()
        return {DESCRIPTION, README, RUNTIME, *(network["file"] for network in networks)}
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return set()
