"""Finds the files of a Hugging Face model in a folder, in the local cache or on the hub."""

import contextlib
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import UserError, import_extra, require, some_of

PREFIX = "hf/"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_SHARD_NAME = re.compile(r"\w[\w .+=-]{0,254}")  # a file's name, with no folder or drive


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Imports and yields `transformers`, with its progress bars and warnings turned off."""
    transformers = import_extra("transformers", "hf", "transformers")
    log = logging.getLogger("transformers")
    level, set_hook = log.level, transformers.logging.set_tqdm_hook
    log.setLevel(logging.ERROR)
    hook = set_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield transformers
    finally:
        set_hook(hook)
        log.setLevel(level)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Could not read {file}: {error}") from error
    require(isinstance(content, dict), f"{file} does not hold a model's settings.")
    return content


def find_in_cache(repository: str, file: str) -> Path | None:
    """Returns the cached copy of a file on the repository's main branch, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    return Path(cached) if isinstance(cached, str) else None


def find_locally(name: str, file: str) -> Path | None:
    """Looks for a file in the model's folder or in the cache, without contacting the hub."""
    if folder := _folder(name):
        return folder / file if os.path.isfile(folder / file) else None
    return find_in_cache(_repository(name), file)


def find(name: str, file: str) -> Path | None:
    """Returns the path of a model's file, downloading it if needed, or None if it does not exist.

    The hub is contacted only if the cache cannot answer. The download uses the revision of the
    cached config.json, so that all files belong together.
    """
    if (local_file := find_locally(name, file)) or _folder(name):
        return local_file
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    repository = _repository(name)
    if _is_known_to_be_absent(repository, file):
        return None
    config = find_in_cache(repository, "config.json")
    revision = config.parent.name if config else None
    bar: Any = functools.partial(tqdm, disable=file.endswith(".json") or None, leave=False)
    try:
        return Path(
            huggingface_hub.hf_hub_download(repository, file, revision=revision, tqdm_class=bar)
        )
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises errors of several libraries
        if config and _status(error.__cause__) == 404:  # a mirror may omit the hub's error code
            return None
        advice = (
            f"To use only the files that are in the cache, set model.model.name=hf/{config.parent}"
            if config
            else "Check the name, or fetch the model on another machine and set "
            "model.model.name=hf/FOLDER."
        )
        raise UserError(
            f"{repository} is not a folder, and its {file} could not be downloaded from the "
            f"Hugging Face hub: {failure_reason(error)}\n{advice}"
        ) from error


def failure_reason(error: BaseException) -> str:
    """Returns the hub's reason for a failed download, with advice if access was denied."""
    from huggingface_hub import errors

    # The client reports a 403, a 429 and offline mode as a bad connection. The cause says more.
    causes = (errors.HfHubHTTPError, errors.OfflineModeIsEnabled)
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, causes):
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    reason = hide_credentials(" ".join(lines)) or type(error).__name__
    log_in = "log in with `hf auth login`, or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return f"{reason}\nThe model is gated. Ask for access on its page on the hub, then {log_in}"
    if _status(error) in (401, 403):
        return f"{reason}\nIf the model is private or your token has expired, {log_in}"
    return reason


def _status(error: BaseException | None) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def config_file(name: str) -> Path:
    if not (file := find(name, "config.json")):
        raise UserError(f"{name} has no config.json, which `save_pretrained` writes for a model.")
    return file


def weight_files(name: str) -> list[Path]:
    """Returns the model's weight file, or all of its shards.

    A complete set on this machine is preferred to a download, whichever format it has.
    """
    missing_shards: list[str] = []
    for search in (find_locally, find):
        for whole_file in WEIGHT_FILES:
            if file := search(name, whole_file):
                return [file]
            shards = _shards(name, f"{whole_file}.index.json", search)
            if shards and all(shards.values()):
                return [path for path in shards.values() if path]
            missing_shards = [shard for shard, path in shards.items() if not path] or missing_shards
    require(not missing_shards, f"{name} lacks {some_of(missing_shards)}.")
    raise UserError(
        f"{name} has no {' or '.join(WEIGHT_FILES)}. Set model.model.pretrained=false to start "
        "from random weights."
    )


def _shards(
    name: str, index_name: str, search: Callable[[str, str], Path | None]
) -> dict[str, Path | None]:
    """Maps each shard in the index to its path. The result is empty if there is no index."""
    if not (index := search(name, index_name)):
        return {}
    weight_map = read_json(index).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    require(
        shards and all(isinstance(shard, str) and _SHARD_NAME.fullmatch(shard) for shard in shards),
        f"{index} is not valid: its weight_map must name files in the model's own folder.",
    )
    return {shard: search(name, shard) for shard in sorted(set(shards))}


def _folder(name: str) -> Path | None:
    folder = os.path.expanduser(name.removeprefix(PREFIX))
    return Path(folder) if os.path.isdir(folder) else None


def _repository(name: str) -> str:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    repository = name.removeprefix(PREFIX)
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UserError(
            f"{repository!r} is neither a folder nor a name on the Hugging Face hub. Give "
            "hf/FOLDER, hf//ABSOLUTE/FOLDER or a name such as hf/facebook/dinov2-small."
        ) from None
    return repository


def _is_known_to_be_absent(repository: str, file: str) -> bool:
    """Returns whether the cache shows that the repository has no such file.

    The cache records each file that was requested and did not exist. `hf download` leaves no such
    records, but it stores the list of the repository's files.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    if not isinstance(try_to_load_from_cache(repository, file), str | None):
        return True
    try:
        return all(entry.path != file for entry in get_cached_repo_tree(repository))
    except CachedRepoTreeNotFoundError:
        return False
