"""From what the user calls a model to a folder on this machine."""

import os
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

lazy from huggingface_hub import RepoFile, errors, list_repo_tree, snapshot_download
lazy from huggingface_hub.constants import HF_HUB_CACHE

from kp.checkpoint.files import (
    INDEX,
    MANIFEST,
    check_disk,
    missing_weights,
    read_json,
    read_text,
    refuse_unfinished,
    weight_files,
)
from kp.errors import KpError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_USUAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
# What a model has beside its weights, as patterns: the files that kp reads, then those of other tools.
OWN_FILES = (
    *_USUAL_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tiktoken.model",
)
OTHER_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "chat_template.json",
    "*processor_config.json",
    "*.py",
    "LICENSE*",
    "NOTICE*",
)
Wanted = bool | Callable[[str], bool]  # all the weights or none, or the files that hold tensors of such names


def locate(model: str | os.PathLike[str], weights: Wanted = False, others: bool = False) -> Path:
    """The folder of a model. A hub name is fetched: OWN_FILES, and its weights and OTHER_FILES if asked."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not name:
        raise KpError(f"the model is {model!r}; give a folder, or a hub name such as owner/model.")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        refuse_unfinished(path)
        return path
    if name.endswith(".gguf"):
        raise KpError(f"{name} is a GGUF file, which kp does not read; use the model's safetensors release.")
    if os.path.exists(path):
        raise KpError(f"{name} is a file; give the folder that holds config.json and the weights.")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise KpError(f"there is no folder {name!r}; check the path, or give a hub name such as owner/model.")
    patterns = [*OWN_FILES, INDEX, MANIFEST, *(OTHER_FILES if others else ())]
    return _cached(name, patterns, weights) or _fetch(name, patterns, weights)


def matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def shards_of(folder: Path, listing: Collection[str], weights: Wanted) -> list[str]:
    shards, homes = weight_files(folder, listing)
    return sorted({homes[name] for name in filter(weights, homes)}) if homes and callable(weights) else shards


def _cached(name: str, patterns: list[str], weights: Wanted) -> Path | None:
    """The cached snapshot, if it is complete.

    Reads the cache directly, since importing the hub's client takes longer than loading a small model.
    """
    repo = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    if not (repo / "refs/main").exists():
        return None
    commit = read_text(repo / "refs/main").strip()
    folder = repo / "snapshots" / commit
    if not (folder / "config.json").exists():
        return None
    # Not every client records what the repository holds; without that list, the weights vouch for the rest.
    recorded = read_json(repo / "trees" / f"{commit}.json", optional=True).get("files")
    held = os.listdir(folder)
    usual = [file for file in _USUAL_FILES if file != "tokenizer.json" or "tiktoken.model" not in held]
    listing = _top_level(recorded or [*usual, *held])
    if not all((folder / file).exists() for file in matching(listing, patterns)):
        return None
    if recorded and not weights:
        return folder
    shards = shards_of(folder, listing, weights)
    return folder if shards and all((folder / shard).exists() for shard in shards) else None


def _top_level(files: Collection[str]) -> set[str]:
    return {file for file in files if "/" not in file}


def _fetch(name: str, patterns: list[str], weights: Wanted) -> Path:
    """Download what the cache lacks. Files that an interrupted run finished are kept."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if not (folder / "config.json").exists():
            raise KpError(f"{name} has no config.json; name a model in Hugging Face format, not GGUF.")
        if weights:
            entries = list_repo_tree(name, revision=folder.name, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            shards = shards_of(folder, _top_level(sizes), weights)
            if not shards:
                raise missing_weights(name, sizes)
            needed = sum(sizes.get(shard, 0) for shard in shards if not (folder / shard).exists())
            check_disk(name, folder.parents[2], needed, "make room, or set HF_HUB_CACHE to a larger disk")
            snapshot_download(name, revision=folder.name, allow_patterns=shards)
        return folder
    except KpError:
        raise
    except errors.GatedRepoError as error:
        raise KpError(
            f"{name} is gated; accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise KpError(
            f"{name} is neither a folder nor a model on the Hugging Face hub; "
            "check the name, or run `hf auth login` if it is private."
        ) from error
    except Exception as error:  # the HTTP client, the Xet client and the disk share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise KpError(
            f"{name} is not a folder, and downloading it failed ({cause}); "
            "check the name, the network and HF_HUB_OFFLINE, then run again to resume."
        ) from error
