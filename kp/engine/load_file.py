"""The file that says how often each expert was chosen: {"format", "version", "layers": {router: counts}}."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kp.checkpoint.files import read_json
from kp.errors import KpError

_FORMAT, _VERSION = "kp expert load", 1


def read_load(path: str | os.PathLike[str], experts: Mapping[str, int]) -> dict[str, list[int]]:
    """The counts for a model whose routers have this many experts."""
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
    for name in [*experts, *layers]:
        counts = layers.get(name)
        if not isinstance(counts, list) or len(counts) != experts.get(name):
            raise KpError(f"{path} was recorded on another model: it differs at {name}. Record a new one.")
        if not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise KpError(f"{path} has a count under {name} that is not a whole number; record a new one.")
    return layers


def add_load(path: str | os.PathLike[str], layers: Mapping[str, Sequence[int]]) -> Path:
    """Add counts to those in the file, if there is one, all at once. Returns its absolute path."""
    experts = {name: len(counts) for name, counts in layers.items()}
    _check(path, experts)
    target = Path(path).expanduser().resolve()
    before = read_load(path, experts) if target.exists() else {name: [0] * n for name, n in experts.items()}
    sums = {name: [a + b for a, b in zip(before[name], layers[name], strict=True)] for name in layers}
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION, "layers": sums}) + "\n")
        draft.replace(target)
    except OSError as error:
        raise KpError(f"cannot write {path} ({error.strerror}); name a file in a folder of yours.") from None
    return target


def _check(path: object, experts: Mapping[str, int]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise KpError(f"the expert load is {path!r}; give the path of a file.")
    if not experts:
        raise KpError("this model has no routed experts; leave out expert_load and record_load.")
