"""The file that says how often experts were chosen. docs/hosts.md gives its format.

In memory a layer's load is [experts, experts]: the rows that chose both, so on the diagonal, each.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kp.checkpoint.files import read_json
from kp.errors import KpError

_FORMAT, _VERSION = "kp expert load", 1


def read_load(path: str | os.PathLike[str], experts: Mapping[str, int]) -> dict[str, NDArray[np.int64]]:
    """By router, for a model whose routers have this many experts."""
    _check(path, experts)
    values = read_json(Path(path).expanduser())
    if values.get("format") != _FORMAT or not isinstance(layers := values.get("layers"), dict):
        raise KpError(
            f"{path} is not a record of expert load; name one that record_load wrote, or a new file."
        )
    if values.get("version") != _VERSION:
        raise KpError(
            f"{path} has version {values.get('version')!r}, and this kp reads {_VERSION}; update kp."
        )
    load = {}
    for name in {**experts, **layers}:
        rows, count = layers.get(name), experts.get(name, 0)
        if not isinstance(rows, list) or not 0 < len(rows) == count:
            raise KpError(f"{path} was recorded on another model: it differs at {name}. Record a new one.")
        load[name] = np.zeros((count, count), np.int64)
        for expert, row in enumerate(rows):
            whole = isinstance(row, list) and all(type(n) is int and 0 <= n < 2**62 for n in row)
            if not whole or len(row) != count - expert:
                raise KpError(f"{path} has damaged counts under {name}; record a new one.")
            load[name][expert, expert:] = load[name][expert:, expert] = row
    return load


def add_load(path: str | os.PathLike[str], load: Mapping[str, NDArray[np.int64]]) -> Path:
    """Add counts to those in the file, if there is one, all at once. Returns its absolute path."""
    experts = {name: len(counts) for name, counts in load.items()}
    _check(path, experts)
    target = Path(path).expanduser().resolve()
    before = read_load(path, experts) if target.exists() and target.stat().st_size else {}
    sums = {name: (counts + before.get(name, 0)).tolist() for name, counts in load.items()}
    layers = {name: [row[expert:] for expert, row in enumerate(rows)] for name, rows in sums.items()}
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION, "layers": layers}) + "\n")
        draft.replace(target)
    except OSError as error:
        raise KpError(f"cannot write {path} ({error.strerror}); name a file in a folder of yours.") from None
    return target


def _check(path: object, experts: Mapping[str, int]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise KpError(f"the expert load is {path!r}; give the path of a file.")
    if not experts:
        raise KpError("this model has no routed experts; leave out expert_load and record_load.")
