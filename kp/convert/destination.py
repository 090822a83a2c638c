"""The folder that a conversion writes: never another's, never taken for whole too soon, and resumable.

Its journal comes first and goes last. While it is there kp refuses the folder, and other tools find neither
a config nor an index. A file of weights has its final name only once it is whole.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kp.checkpoint.files import JOURNAL, check_disk, read_json
from kp.convert.writer import PARTIAL, File, document, flush, publish
from kp.errors import KpError

_SPARE_BYTES = 16 << 20  # for the file system's own records
_HARMLESS = {"lost+found", JOURNAL + PARTIAL}


def fingerprint(paths: Sequence[Path]) -> str:
    """Changes when any of the files does. Hashing their contents would take as long as converting them."""
    facts = [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Destination:
    def __init__(self, folder: str | os.PathLike[str], source: Path) -> None:
        if not os.fspath(folder):
            raise KpError("the destination is empty; give the path of a new folder.")
        self.folder = Path(os.path.expanduser(folder))
        if self.folder.is_dir() and self.folder.samefile(source):
            raise KpError(
                f"{self.folder} is the model itself, which is never overwritten; give a new folder."
            )
        self._refuse_foreign()

    @contextmanager
    def claim(
        self, options: str, source: str, files: Sequence[File], small_bytes: int
    ) -> Iterator[list[File]]:
        """Hold the folder against other runs, and yield the files that it still lacks."""
        layout = hashlib.sha256()
        for file in files:
            layout.update(file.name.encode() + file.header()[0])
        journal = {"options": options, "source": source, "layout": layout.hexdigest()}
        try:
            if not self.folder.exists():
                self._check_disk(files, small_bytes)
                self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self._refuse_foreign()
                if (self.folder / JOURNAL).exists():
                    self._refuse_another(journal)
                missing = [file for file in files if _size(self.folder / file.name) != file.size_bytes]
                for file in missing:
                    (self.folder / (file.name + PARTIAL)).unlink(missing_ok=True)
                self._check_disk(missing, small_bytes)
                self._save(JOURNAL, document(journal))
                yield missing
        except OSError as error:
            raise KpError(
                f"cannot write {self.folder} ({error.strerror}); mend that, and run the same command again."
            ) from error

    def finish(self, small: Mapping[str, bytes]) -> None:
        """Write the small files, with config.json last, since no tool opens a folder without it."""
        flush(self.folder)
        for name in sorted(small, key=lambda name: name == "config.json"):
            self._save(name, small[name])
        (self.folder / JOURNAL).unlink()
        flush(self.folder)

    def _save(self, name: str, data: bytes) -> None:
        (self.folder / (name + PARTIAL)).write_bytes(data)
        publish(self.folder / name)
        flush(self.folder)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise KpError(f"another `kp convert` is writing {self.folder}; wait for it to end.") from None
            except OSError:  # some network file systems have no such locks
                pass
            yield
        finally:
            os.close(descriptor)

    def _refuse_foreign(self) -> None:
        if not os.path.lexists(self.folder):
            return
        if not self.folder.is_dir():
            raise KpError(f"{self.folder} is not a folder; give a new or empty one.")
        held = set(os.listdir(self.folder)) - _HARMLESS
        if held and JOURNAL not in held:
            raise KpError(
                f"{self.folder} already holds files, such as {min(held)}, and is not an unfinished "
                "conversion; give a new or empty folder."
            )

    def _refuse_another(self, journal: Mapping[str, str]) -> None:
        begun = read_json(self.folder / JOURNAL)
        causes = {
            "options": f"with {begun.get('options')}; give those options, or",
            "source": "from another model, or one whose files have changed since;",
            "layout": "by another version of kp;",
        }
        for key, cause in causes.items():
            if begun.get(key) != journal[key]:
                raise KpError(f"{self.folder} was begun {cause} remove that folder to start again.")

    def _check_disk(self, files: Sequence[File], small_bytes: int) -> None:
        needed_bytes = sum(file.size_bytes for file in files) + small_bytes + _SPARE_BYTES
        check_disk(
            "the conversion", self.folder, needed_bytes, "make room, or give a folder on a larger disk"
        )


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
