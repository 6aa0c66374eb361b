"""From an ``hf://`` address to a file in the Hub's cache. Only that one file is fetched, and nothing here opens it."""

import os
import re
from pathlib import Path

from sb3_marl.utils.validation import import_extra

#: The checkpoint's name in a repository, unless the address gives another.
MODEL_FILE = "model.zip"
#: ``pathlib`` merges the two slashes, and on Windows turns them round.
_PREFIX = re.compile(r"hf:[/\\]+")
_FORM = "hf://owner/name, optionally followed by @revision and by /file"


def is_hub_address(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and _PREFIX.match(str(path)) is not None


def download(address: str | os.PathLike, is_checkpoint: bool = True) -> Path:
    """Fetch a file unless the cache has it. Without a connection, the cached one serves.

    :param address: ``hf://owner/name[@revision][/file]``.
    :param is_checkpoint: if so, the address may leave out the file's suffix, or all of its name.
    """
    address = _PREFIX.sub("hf://", str(address), count=1).replace("\\", "/")
    hub = import_extra("huggingface_hub", "hub", f"Loading {address}")
    errors = import_extra("huggingface_hub.errors", "hub", f"Loading {address}")
    try:
        uri = hub.parse_hf_uri(address)
    except ValueError as error:
        raise ValueError(f"{address!r} is no address of a file on the Hub. Write {_FORM}. ({error})") from None
    if ".." in f"{uri.revision}/{uri.path_in_repo}".split("/"):  # Both become parts of a path in the cache.
        raise ValueError(f"{address!r} leads out of its repository. Write it without '..'.")
    if not (uri.path_in_repo or is_checkpoint):
        raise ValueError(f"{address} names no file. Add the file's name, as in {address.rstrip('/')}/NAME.")
    name = uri.path_in_repo or MODEL_FILE
    if is_checkpoint and not name.lower().endswith(".zip"):
        name += ".zip"

    try:
        return Path(hub.hf_hub_download(uri.id, name, repo_type=uri.type, revision=uri.revision))
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"The repository {uri.id} is gated. Ask for access on its page, and log in with: hf auth login"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"The Hub has no repository {uri.id} that you may read. Check the name, or for a private one log in with: "
            "hf auth login"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"The repository {uri.id} has no revision {uri.revision!r}. Name a branch, a tag or a commit."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"Cannot fetch {address}, and it is not in the cache. Check the connection, HF_ENDPOINT and "
            f"HF_HUB_OFFLINE. ({error.__cause__ or error})"
        ) from error
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(
            f"The repository {uri.id} has no file {name!r}. Name one of its files, as in hf://{uri.id}/NAME.zip."
        ) from error
