"""Digests by which hosts are found to hold the same kp and the same checkpoint."""

import hashlib
import json
import os
from pathlib import Path

from kp import isa
from kp.checkpoint.config import Config
from kp.checkpoint.files import weight_files
from kp.checkpoint.tensors import Checkpoint

_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each file: fine-tunes differ from their base in nothing but the data


def kp_digest() -> str:
    digest = hashlib.sha256(repr({isa.core(name).SOURCES for name in isa.available()[:1]}).encode())
    for path in sorted(Path(isa.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def config_digest(config: Config) -> str:
    return json.dumps(config.values, sort_keys=True)


def checkpoint_digests(folder: Path) -> dict[str, str]:
    """By file name."""
    Checkpoint(folder)  # names a file that is missing or cut short
    digests = {"config.json": config_digest(Config.load(folder))}
    for name in weight_files(folder, os.listdir(folder))[0]:
        with (folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            starts = (max(size - _SAMPLE_BYTES, 0) * i // (_SAMPLES - 1) for i in range(_SAMPLES))
            samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)
        digests[name] = f"{size} {hashlib.sha256(samples).hexdigest()}"
    return digests
