"""The folder of a run: never another's, and sound whenever the run is killed.

A file or a folder in it has its final name only once it is whole. Lines of the log past the last checkpoint
are dropped on resuming.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kp.checkpoint.files import read_json, read_text
from kp.convert.writer import PARTIAL, document, flush, publish
from kp.errors import KpError

VERSION = 1  # of all that the folder holds
STATE = "state.json"  # in a checkpoint, beside its tensors
_RUN, _LOG = "run.json", "log.jsonl"

Record = dict[str, Any]  # a step's line in the log


class RunFolder:
    """Only the first rank calls what writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokenizer, self.held_out = path / "tokenizer", path / "held-out.txt"
        self.model, self.plot = path / "model", path / "loss.png"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def model_at(self, step: int) -> Path:
        return self.path / f"model-{step}"

    def saved_steps(self, kind: str = "checkpoint") -> list[int]:
        numbers = (path.name.removeprefix(f"{kind}-") for path in self.path.glob(f"{kind}-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    @contextmanager
    def claim(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Hold the folder against other runs. It is new, or was begun with these settings."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise KpError(f"{self.path} is not a folder; give --output a new or empty one.")
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no such locks
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise KpError(f"another `kp train` is writing {self.path}; wait for it to end.") from None
            self._begin(json.loads(json.dumps(settings)))
            yield
        finally:
            os.close(descriptor)

    def _begin(self, settings: dict[str, Any]) -> None:
        held = set(os.listdir(self.path)) - {"lost+found", _RUN + PARTIAL}
        if held and not is_run(self.path):
            raise KpError(
                f"{self.path} already holds files, such as {min(held)}, and is not a training run; "
                "give --output a new or empty folder."
            )
        begun = read_settings(self.path) if held else {}
        if self.saved_steps() or self.saved_steps("model"):
            if changed := differences(settings, begun):
                raise KpError(
                    f"{self.path} was begun with {changed[0]} = {begun.get(changed[0])!r}, not "
                    f"{settings.get(changed[0])!r}; restore that to resume, or give a new --output."
                )
            return self._check_resumable()
        shutil.rmtree(self.tokenizer, ignore_errors=True)  # a run that saved nothing is replaced
        save_file(self.path / _RUN, document({"kp_train": VERSION, "settings": settings}))

    def _check_resumable(self) -> None:
        if (exported := max(self.saved_steps("model"), default=0)) > max(self.saved_steps(), default=0):
            raise KpError(
                f"{self.path} reached step {exported:,}, and its checkpoint is gone; "
                "restore it, or give a new --output. --compare can still draw this run."
            )
        if self.model.is_dir() and not self.model.is_symlink():  # as `scp -r` leaves it
            raise KpError(f"{self.model} is a folder in place of a link; move it away, and run again.")

    def rewind(self, step: int) -> list[Record]:
        """Cut the log after this step, and return it."""
        records = read_log(self.path)[:step] if step else []
        if len(records) < step:
            raise KpError(f"{self.path / _LOG} ends before step {step}; restore it, or give a new --output.")
        save_file(self.path / _LOG, "".join(json.dumps(record) + "\n" for record in records).encode())
        return records

    def append(self, record: Record, durable: bool) -> None:
        with (self.path / _LOG).open("a") as file:
            file.write(json.dumps(record) + "\n")
        if durable:
            flush(self.path / _LOG)

    def drop_older_checkpoints(self) -> None:
        for step in self.saved_steps()[:-1]:
            shutil.rmtree(self.checkpoint(step))

    def link_model(self, step: int) -> None:
        link = self.model.with_name(self.model.name + PARTIAL)
        link.unlink(missing_ok=True)
        link.symlink_to(self.model_at(step).name)
        link.replace(self.model)


def is_run(folder: Path) -> bool:
    try:
        return "kp_train" in read_json(folder / _RUN)
    except KpError:
        return False


def read_settings(folder: Path) -> dict[str, Any]:
    """Those that a run was begun with."""
    if not is_run(folder):
        raise KpError(f"{folder} is not a training run; give the output folder of `kp train`.")
    begun = read_json(folder / _RUN)
    if begun["kp_train"] != VERSION:
        raise KpError(
            f"{folder} is a run in format {begun['kp_train']}, and this kp reads {VERSION}; "
            "use the kp that began it, or another folder."
        )
    return dict(begun["settings"])


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def read_log(folder: Path) -> list[Record]:
    """Without a last line that is still being written."""
    path = folder / _LOG
    try:
        return [json.loads(line) for line in read_text(path).split("\n")[:-1]]
    except json.JSONDecodeError:
        raise KpError(f"{path} has a line that is not JSON; restore it, or remove that line.") from None


def save_file(path: Path, data: bytes) -> None:
    path.with_name(path.name + PARTIAL).write_bytes(data)
    publish(path)


def save_folder(
    path: Path, small: Mapping[str, bytes], write_more: Callable[[Path], None] = lambda _: None
) -> None:
    written = path.with_name(path.name + PARTIAL)
    shutil.rmtree(written, ignore_errors=True)
    written.mkdir()
    for name, data in small.items():
        save_file(written / name, data)
    write_more(written)
    publish(path)
    flush(path.parent)
