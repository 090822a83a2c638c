"""Rewrites a model: to kp's packed store, or to a Hugging Face folder in another number format."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from kp.checkpoint.config import Config
from kp.checkpoint.files import read_json
from kp.checkpoint.formats import refuse_download
from kp.checkpoint.hub import OTHER_FILES, OWN_FILES, locate, matching
from kp.checkpoint.store import read_manifest
from kp.checkpoint.tensors import Checkpoint
from kp.convert import export, packed
from kp.convert.destination import Destination, fingerprint
from kp.convert.writer import lay_out, write_files
from kp.engine.contents import Contents, check_files
from kp.errors import KpError
from kp.numa.topology import Topology
from kp.ops import Precision
from kp.request import check_choice

TARGETS = ("packed", "bf16", "channel-int8")


@dataclass(frozen=True)
class Report:
    files: int  # of weights
    total_bytes: int
    kept_bytes: int  # that an interrupted run had finished


def convert(
    model: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    to: str = "packed",
    weights: Precision | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], None] = lambda done_bytes, total_bytes: None,
) -> Report:
    """Checks all that it can before downloading, and all the rest before writing. Threads call `progress`."""
    check_choice("to", to, TARGETS)
    if weights is not None:
        check_choice("weights", weights, get_args(Precision))
        if to != "packed":
            raise KpError(f"--weights is the format of a packed store; leave it out with --to {to}.")
    threads = sum(len(seat.cpus) for seat in Topology.read().seats(None, threads))
    folder = locate(model)
    out = Destination(destination, folder)
    if read_manifest(folder):
        raise KpError(f"{model} is a packed store, which cannot be converted again; give the original model.")
    config = Config.load(folder)
    refuse_download(model, config.values)
    # This refuses what kp cannot run, which may still be rewritten.
    expected = Contents.expected(config, weights, mtp=True).whole(config) if to == "packed" else None

    folder = locate(model, weights=True, others=to != "packed")
    checkpoint = Checkpoint(folder)
    if expected:
        program = Contents.found(checkpoint, config, weights, expected).whole(config)
        check_files(checkpoint, config, program)
        output, options = packed.output(checkpoint, program), f"--to {to} --weights {program.format}"
    else:
        output = export.output(checkpoint, read_json(folder / "config.json"), int8=to == "channel-int8")
        options = f"--to {to}"
    copied = [folder / name for name in matching(os.listdir(folder), (*OWN_FILES, *OTHER_FILES))]
    small = {path.name: path.read_bytes() for path in copied if path.is_file()}
    files = lay_out(output)
    small |= output.documents({entry.name: file.name for file in files for entry in file.entries})

    sources = [*checkpoint.paths, folder / "config.json"]
    source = fingerprint(sources)
    with out.claim(options, source, files, sum(map(len, small.values()))) as missing:
        total_bytes = sum(file.size_bytes for file in files)
        kept_bytes = total_bytes - sum(file.size_bytes for file in missing)
        write_files(out.folder, missing, threads, lambda done: progress(kept_bytes + done, total_bytes))
        if fingerprint(sources) != source:
            raise KpError(f"{folder} changed while it was read; remove {out.folder} and convert again.")
        out.finish(small)
    return Report(len(files), total_bytes, kept_bytes)
