"""The zip that holds a checkpoint, a replay buffer, demonstrations or a network: JSON, arrays and tensors."""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import stable_baselines3
import torch as th

from sb3_marl.hub.download import download, is_hub_address
from sb3_marl.utils.files import replacing
from sb3_marl.utils.validation import format_bytes, total_memory
from sb3_marl.version import __version__

FORMAT_VERSION = 2

MAX_MEMBERS = 100_000
MAX_DATA_BYTES = 64 * 2**20
MAX_NESTING = 100
#: Members may unpack to this allowance plus a multiple of the file's size. We write them uncompressed.
UNPACKED_ALLOWANCE = 256 * 2**20
UNPACKED_RATIO = 100

Stream = IO[bytes] | io.BufferedIOBase
File = str | os.PathLike | Stream

#: The suffixes that each kind of file may have. The first is added to a bare name.
_SUFFIXES = {
    "checkpoint": (".zip",),
    "network": (".zip",),
    "learned reward": (".zip",),
    "replay buffer": (".npz", ".pkl", ".zip"),
    "demonstration set": (".npz", ".zip"),
}


class CheckpointError(ValueError):
    """A saved file is damaged, too large, of another kind or of a newer format, or does not fit the model."""


def _damaged(cause: str, kind: str = "file") -> CheckpointError:
    return CheckpointError(f"it is damaged, truncated or not an sb3_marl {kind} ({cause}). Use another copy")


@contextmanager
def reporting_damage(kind: str = "file") -> Iterator[None]:
    """Report any error as damage to the file. Use it only around code that works on the file's contents alone."""
    try:
        yield
    except CheckpointError:
        raise
    except MemoryError as error:
        raise CheckpointError(f"it asks for more memory than is free ({error})") from error
    except Exception as error:
        raise _damaged(f"{type(error).__name__}: {error}", kind) from error


class _Entries(dict):
    """The top level of a file's JSON, where a missing key means damage."""

    def __missing__(self, key: str) -> NoReturn:
        raise _damaged(f"it has no entry {key!r}")


def with_suffix(path: str | os.PathLike, kind: str) -> Path:
    """Add the suffix for ``kind``. Dots in a name are common (``lr0.001``), so only a known suffix counts as one."""
    path = Path(path).expanduser()
    suffixes = _SUFFIXES[kind]
    if not path.name:
        raise ValueError(f"{str(path)!r} has no file name. Add one, such as 'model'.")
    return path if path.suffix.lower() in suffixes else path.with_name(path.name + suffixes[0])


def write_archive(
    file: File, kind: str, data: Mapping[str, object], arrays: Mapping[str, np.ndarray], tensors: Mapping[str, object]
) -> None:
    """Write a zip. A file that is already at the path is replaced only once the new one is whole.

    :param data: JSON values, as an ``Encoder`` makes them.
    :param arrays: the arrays that the encoder has set aside, each of which becomes a ``.npy`` member.
    :param tensors: state dicts, each of which becomes a ``.pth`` member.
    """
    header = {"format": f"sb3_marl {kind}", "format_version": FORMAT_VERSION, "sb3_marl_version": __version__}
    text = json.dumps({**header, "tensors": list(tensors), **data}, indent=1, allow_nan=False)
    if len(text) > MAX_DATA_BYTES or len(arrays) + len(tensors) + 2 > MAX_MEMBERS:
        raise ValueError(
            f"This {kind} would have more than {MAX_MEMBERS:,} arrays or {format_bytes(MAX_DATA_BYTES)} of JSON, and "
            "could not be loaded. If an attribute is a very long list, make it an array, or name it in exclude."
        )
    if not isinstance(file, str | os.PathLike):
        _write_members(file, text, arrays, tensors)
        return
    if is_hub_address(file):
        raise ValueError(f"Cannot save to {file}. Save to a path, and send that to the Hub with: hf upload")
    path = with_suffix(file, kind)
    try:
        with replacing(path) as target:
            _write_members(target, text, arrays, tensors)
    except OSError as error:
        # A failed write names no file, and a failed open names the temporary one.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _write_members(target: Stream, text: str, arrays: Mapping[str, np.ndarray], tensors: Mapping[str, object]) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("data", text)
        for name, state in tensors.items():
            serialized = io.BytesIO()
            th.save(state, serialized)
            archive.writestr(f"{name}.pth", serialized.getbuffer())
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)


class CheckedZip:
    """An open zip that is laid out like SB3's, and within our limits. Its checksums guard every read."""

    def __init__(self, archive: zipfile.ZipFile, n_bytes: int, kind: str, path: Path | None) -> None:
        self.path = path
        self._archive = archive
        self._allowed_bytes = min(UNPACKED_ALLOWANCE + UNPACKED_RATIO * n_bytes, total_memory())
        self._check_limits(archive)
        if "data" not in archive.namelist():
            raise CheckpointError(f"it has no 'data' member, so it is damaged or is not an sb3_marl {kind}")
        if archive.getinfo("data").file_size > MAX_DATA_BYTES:
            raise CheckpointError(f"its 'data' member is larger than the limit of {MAX_DATA_BYTES // 2**20} MiB")
        data = _parse_json(self._read("data"))
        self.data: dict[str, Any] = _Entries(data if isinstance(data, dict) else {})
        self.is_sb3s = "format" not in self.data and "policy_class" in self.data

    @property
    def version(self) -> int:
        """The file's format version. The content of an older one goes through ``storage.upgrades``."""
        return int(self.data["format_version"])

    def check_format(self, kind: str) -> None:
        if self.is_sb3s:
            raise CheckpointError(
                "it was saved by Stable-Baselines3. Act with it through sb3_marl.load, or, if it is DDPG's or TD3's, "
                "train it on through DDPG.load or ITD3.load"
            )
        found = self.data.get("format")
        if found != f"sb3_marl {kind}":
            raise CheckpointError(f"its format is {found!r}, and not 'sb3_marl {kind}'")
        version = self.data["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"it has format version {version!r}, and this release reads up to version {FORMAT_VERSION}. "
                "Upgrade sb3_marl to open a newer format"
            )

    def array(self, name: str) -> np.ndarray:
        """Read an array. It owns its memory, so that a replay buffer can free it piece by piece as it takes rows."""
        with reporting_damage(), self._archive.open(name) as member:
            array: np.ndarray = np.lib.format.read_array(member, allow_pickle=False)
            # The checksum is only compared at the end of a member.
            if member.read(1):
                raise CheckpointError(f"its member {name!r} is longer than its header says")
        if isinstance(array.base, np.ndarray) and array.flags.c_contiguous:
            # NumPy has returned a view of the flat array that it read. Resizing to the same size copies nothing.
            owner = array.base
            owner.resize(array.shape, refcheck=False)
            return owner
        return array

    @reporting_damage()
    def tensors(self) -> dict[str, dict[str, Any]]:
        """Read every state dict."""
        return {name: self.state_dict(name) for name in self.data["tensors"]}

    @reporting_damage()
    def state_dict(self, name: str) -> dict[str, Any]:
        serialized = self._read(f"{name}.pth")
        if serialized.startswith(b"PK"):  # Since torch 1.6, its format is itself a zip.
            with zipfile.ZipFile(io.BytesIO(serialized)) as inner:
                self._check_limits(inner)
        try:
            return th.load(io.BytesIO(serialized), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise CheckpointError(f"its member '{name}.pth' holds more than tensors, and is not loaded") from None

    def _read(self, name: str) -> bytes:
        # With a length, a member that understates its size is not unpacked in full first.
        with self._archive.open(name) as member:
            return member.read(self._archive.getinfo(name).file_size + 1)

    def _check_limits(self, archive: zipfile.ZipFile) -> None:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS:
            raise CheckpointError(f"it has {len(members):,} members, more than the limit of {MAX_MEMBERS:,}")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise CheckpointError("it is damaged, or compressed with a method other than deflate")
        unpacked = sum(member.file_size for member in members)
        if unpacked > self._allowed_bytes:
            raise CheckpointError(
                f"its members unpack to {format_bytes(unpacked)}, past the limit for a file of its size, "
                f"{format_bytes(self._allowed_bytes)}. If you compressed it yourself, zip it without compression"
            )


@contextmanager
def read_archive(file: File, kind: str) -> Iterator[CheckedZip]:
    """Open one of our own files, and check its kind and version."""
    with open_zip(file, kind) as archive:
        archive.check_format(kind)
        yield archive


@contextmanager
def open_zip(file: File, kind: str) -> Iterator[CheckedZip]:
    """Open a zip of ours or of SB3's.

    An error in the ``with`` block becomes a ``CheckpointError``. Only one from reading is reported as damage.
    """
    with ExitStack() as stack:
        path = find_file(file, kind) if isinstance(file, str | os.PathLike) else None
        source: Any = file if path is None else stack.enter_context(path.open("rb"))
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise TypeError(f"Expected a path or a file opened with 'rb', not {file!r}.")
        name = getattr(source, "name", "the file")
        try:
            with reporting_damage(kind):
                n_bytes = source.seek(0, io.SEEK_END)
                if n_bytes > total_memory():
                    raise CheckpointError(f"it has {format_bytes(n_bytes)}, more than this machine's memory")
                archive = CheckedZip(stack.enter_context(zipfile.ZipFile(source)), n_bytes, kind, path)
            yield archive
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load {name}: {error}.") from error.__cause__
        except Exception as error:
            raise CheckpointError(
                f"Loading {name} stopped at {type(error).__name__}: {str(error).rstrip('.')}. What was read from it "
                "matched its checksums, so check the arguments of this call first, and then where the file came from."
            ) from error


def find_file(path: str | os.PathLike, kind: str) -> Path:
    """Find the file that a user means: with its suffix added, as it is spelled, within a run's folder or on the Hub."""
    if is_hub_address(path):
        return download(path, is_checkpoint=kind == "checkpoint")
    given = Path(path).expanduser()
    candidates = [with_suffix(given, kind), given] if given.name else [given]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    if kind == "checkpoint" and given.is_dir():
        # In a run's folder, the model is named like the folder of its settings.
        zips = sorted(given.glob("*.zip"))
        models = [file for file in zips if file.with_suffix("").is_dir()] or zips
        if len(models) == 1:
            return models[0]
        raise FileNotFoundError(
            f"The folder {given} holds {len(zips)} checkpoints. Name one, or the folder of one run."
        )
    raise FileNotFoundError(f"There is no {kind} at {with_suffix(path, kind)}.")


def _parse_json(text: bytes) -> object:
    too_deep = CheckpointError(f"its 'data' member is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(MAX_NESTING):
        level = [child for item in level for child in _children(item)]
    if level:
        raise too_deep
    return data


def _children(item: object) -> Iterable[object]:
    if isinstance(item, dict):
        return item.values()
    return item if isinstance(item, list) else ()
