"""The files of a model folder: reading the small ones, and naming those that hold the weights."""

import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kp.errors import KpError, format_bytes

INDEX = "model.safetensors.index.json"
MANIFEST = "kp-store.json"  # a packed store's index, under a name that other tools do not open
JOURNAL = "kp-convert.json"  # in a folder for as long as `kp convert` has not finished it
_SINGLE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """A clone made without Git LFS holds a few lines of text in place of each large file."""
    if head.startswith(_LFS_POINTER):
        raise KpError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder.")


def refuse_unfinished(folder: Path) -> None:
    if os.path.exists(folder / JOURNAL):
        raise KpError(f"{folder} is half written; run the same `kp convert` command again to finish it.")


def check_disk(what: str, folder: Path, needed_bytes: int, remedy: str) -> None:
    """The folder need not exist yet."""
    places = folder.absolute(), *folder.absolute().parents
    if needed_bytes > (free_bytes := shutil.disk_usage(next(filter(Path.exists, places))).free):
        raise KpError(
            f"{what} needs {format_bytes(needed_bytes)} in {folder}, and its disk has "
            f"{format_bytes(free_bytes)} free; {remedy}."
        )


def read_text(path: Path) -> str:
    """A UTF-8 file, without its byte-order mark."""
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        return data.decode("utf-8-sig")
    except OSError as error:
        raise KpError(f"cannot read {path} ({error.strerror}); check the file and its permissions.") from None
    except UnicodeDecodeError as error:
        raise KpError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """A file that holds one JSON object. An optional file that is absent reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise KpError(
            f"{path} is broken JSON at line {error.lineno} ({error.msg}); fix it or download it again."
        ) from None
    if not isinstance(values, dict):
        raise KpError(f"{path} does not hold a JSON object; fix it or download it again.")
    return values


def weight_files(folder: Path, listing: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The safetensors files that a model needs, given the names at its top level, and tensor -> file.

    The map is empty without an index. Of the listed files, only the index has to be on disk yet.
    """
    index = folder / (MANIFEST if MANIFEST in listing else INDEX)
    if _SINGLE in listing and index.name == INDEX:  # as in transformers, it wins over an index left behind
        return [_SINGLE], {}
    if index.name not in listing:
        return sorted(name for name in listing if name.endswith(".safetensors") and name[0] != "."), {}
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or set(map(type, homes.values())) != {str}:
        raise KpError(f"{index} has no weight_map of tensors to files; download it again.")
    names = sorted(set(homes.values()))
    for name in names:  # judged by name, since the hub cache's own symlinks do leave the folder
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise KpError(f"{index} points outside its folder, to {name!r}; use a trusted copy.")
    return names, homes


def missing_weights(model: object, listing: Collection[str]) -> KpError:
    """Why a model without safetensors cannot be opened."""
    if any(name.endswith(".gguf") for name in listing):
        return KpError(f"{model} holds GGUF files, which kp does not read; use the safetensors release.")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in listing):
        return KpError(
            f"{model} holds only pickled weights (.bin, .pt), which can run code when opened; "
            "use a safetensors release, or save one with transformers' save_pretrained."
        )
    return KpError(f"{model} has no .safetensors files; download the model's weights.")
