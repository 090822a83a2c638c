"""A run from start to end: begin or resume, step, measure, save, and export the model."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from kp.checkpoint.files import read_json
from kp.checkpoint.tensors import Checkpoint
from kp.convert.writer import document
from kp.errors import KpError
from kp.text.tokenizer import Tokenizer
from kp.train import plot, tensors, vocabulary
from kp.train.data import Corpus, Cursor, Stream, draft_prompts, held_out_windows
from kp.train.folder import (
    STATE,
    Record,
    RunFolder,
    differences,
    read_log,
    read_settings,
    save_file,
    save_folder,
)
from kp.train.origin import Origin
from kp.train.ranks import Ranks, join
from kp.train.settings import Settings
from kp.train.trainer import Trainer

_LINE_SECONDS = 5  # between lines of progress
_FEWEST_SHUFFLED = 32  # sequences, since the last of a block is filled with its first tokens
# What a resumed run may change. Data is known by its contents, so it may move.
_FREE = {
    *("train.activation_checkpointing", "train.micro_batch", "train.eval_every", "train.save_every"),
    *("data.files", "data.held_out"),
}


def train(
    settings: Settings,
    output: Path,
    steps: int | None = None,
    compare: Sequence[Path] = (),
    note: Callable[[str], None] = lambda line: None,
) -> dict[str, Any] | None:
    """Train up to step `steps`, and plot the runs in `compare` too. Only the first rank has a result."""
    begun = {path: read_settings(path) for path in compare}
    others = [(path.resolve().name, read_log(path)) for path in compare]
    with join() as ranks, _memory_errors(), ExitStack() as stack:
        run = _Run(settings, RunFolder(output), ranks, stack, note if ranks.index == 0 else lambda line: None)
        for path, theirs in begun.items():  # a gap between two curves has every one of these for a cause
            changed = differences(read_settings(output), theirs)
            run.note(f"{path} differs in {', '.join(changed) or 'no setting'}")
        run.advance(settings.train.steps if steps is None else steps)
        result = run.finish()
        if ranks.index == 0:
            save_file(run.folder.plot, plot.draw([*others, (output.resolve().name, run.records)]))
    return result if ranks.index == 0 else None


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # on a CPU, torch has no class of its own for it
        if "allocate" not in str(error):
            raise
        raise KpError(
            "memory ran out; set train.activation_checkpointing = true, "
            "lower train.micro_batch, or begin a run with a lower train.sequence_length."
        ) from None


class _Run:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        ranks: Ranks,
        stack: ExitStack,
        note: Callable[[str], None],
    ) -> None:
        """The folder stays claimed until `stack` closes."""
        self.settings, self.folder, self.ranks, self.note = settings, folder, ranks, note
        train, data = settings.train, settings.data
        if train.batch % (train.micro_batch * ranks.count):
            raise KpError(
                f"{ranks.count} ranks cannot share train.batch {train.batch} in micro-batches of "
                f"{train.micro_batch}; the ranks times train.micro_batch must divide it."
            )
        origin, corpus = Origin(settings), Corpus(data)
        ranks.first(lambda: stack.enter_context(folder.claim(_identity(settings, origin, corpus))))
        ranks.first(lambda: self._prepare(corpus))
        tokenizer = Tokenizer.load(folder.tokenizer)
        assert tokenizer
        self.config = self._with_tokens(origin.config, tokenizer)
        self.lead = tokenizer.encode("")  # the start token, if there is one
        end = self.config["eos_token_id"]
        text = corpus.held_out(tokenizer.decode([end, *self.lead], skip_special_tokens=False))
        ranks.first(lambda: save_file(folder.held_out, text.encode()))
        self.held_ids = tokenizer.encode(text, False)[: data.held_out_tokens + 1]
        self.held_out = held_out_windows(self.lead, self.held_ids, train.sequence_length)
        block_tokens = max(data.shuffle_tokens, _FEWEST_SHUFFLED * train.sequence_length)
        self.stream = Stream(corpus, tokenizer, end, train.sequence_length, block_tokens, train.seed)
        self.trainer = Trainer(self.config, train, settings.precision, ranks)
        note(
            f"{self.config['model_type']}: {self.trainer.size:,} weights, {settings.precision.format}, "
            f"{train.batch:,} x {train.sequence_length:,} tokens a step, {ranks.count} x {ranks.device.type}"
        )
        self.records = self._restore(origin)

    def _prepare(self, corpus: Corpus) -> None:
        model, folder = self.settings.model, self.folder
        if not folder.tokenizer.exists():
            if source := self.settings.data.tokenizer or model.start_from:
                files = vocabulary.copied(source)
            else:
                files = vocabulary.learnt(corpus.pieces(), model.vocab_size)
            save_folder(folder.tokenizer, files)

    def _with_tokens(self, config: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
        settings, size = self.settings, vocabulary.size(self.folder.tokenizer)
        if tokenizer.eos_token_id is None:
            raise KpError(
                "the tokenizer names no eos_token, which ends each document; set data.tokenizer to another."
            )
        if settings.model.start_from or "vocab_size" in settings.given:
            if size > config["vocab_size"]:
                raise KpError(
                    f"the tokenizer has {size:,} tokens, and the model {config['vocab_size']:,}; "
                    "remove model.vocab_size or data.tokenizer."
                )
            size = config["vocab_size"]
        start = next(iter(tokenizer.encode("")), None)
        return config | {"vocab_size": size, "bos_token_id": start, "eos_token_id": tokenizer.eos_token_id}

    def _restore(self, origin: Origin) -> list[Record]:
        """Fill the trainer from the last checkpoint, or else from the origin. Returns the log so far."""
        folder, weights = self.folder, self.trainer.weights
        if step := self.ranks.first(lambda: max(folder.saved_steps(), default=0)):
            checkpoint = Checkpoint(folder.checkpoint(step))
            for name, tensor in self.trainer.state().items():
                tensors.assign(tensor, tensors.read(checkpoint, name, tuple(tensor.shape)))
            self.stream.cursor = Cursor(**read_json(folder.checkpoint(step) / STATE)["cursor"])
            self.note(f"resuming {folder.path} after step {step:,}")
        elif lacking := origin.fill(weights, self.ranks.first(lambda: origin.fetch(weights))):
            self.note(f"{len(lacking)} tensors are new and start at random, such as {lacking[0]}")
        return self.ranks.first(lambda: folder.rewind(step))

    def advance(self, last: int) -> None:
        train, folder, due, repeating = self.settings.train, self.folder, 0.0, False
        if last < len(self.records):
            raise KpError(
                f"{folder.path} is already at step {len(self.records):,}; "
                "give --steps at least that, or a new --output."
            )
        for step in range(len(self.records) + 1, last + 1):
            windows, started = self.stream.take(train.batch), time.monotonic()
            if not repeating and (repeating := self.stream.started_over):
                self.note(f"the data has run out, and step {step:,} reads it again")
            record: Record = {"step": step, **self.trainer.step(step, windows)}
            record["seconds"] = time.monotonic() - started
            if measured := step % train.eval_every == 0 or step == last:
                record["held_out_loss"] = self._held_out_loss()
            saving = step % train.save_every == 0 or step == last
            self.records.append(record)
            if self.ranks.index == 0:
                folder.append(record, durable=saving)
            if saving:
                small = {STATE: document({"cursor": asdict(self.stream.cursor)})}
                tensors.save(folder.checkpoint(step), self.trainer.state(), small, self.ranks)
                self.ranks.first(folder.drop_older_checkpoints)
            if measured or time.monotonic() >= due:
                due = time.monotonic() + _LINE_SECONDS
                self.note(_progress(record, last, windows[:, 1:].size))

    def _held_out_loss(self) -> float:
        loss = self.trainer.held_out_loss(self.held_out, len(self.lead))
        if not loss < 700:  # its perplexity must be a float
            raise KpError(
                f"the held-out loss is {loss:.3g}; lower train.learning_rate, and give a new --output."
            )
        return loss

    def finish(self) -> dict[str, Any]:
        """Export the model, unless this step's is there, and report."""
        folder, step = self.folder, len(self.records)
        if not self.ranks.first(folder.model_at(step).exists):
            small = {path.name: path.read_bytes() for path in folder.tokenizer.iterdir()}
            weights, draft = dict(self.trainer.weights), f"model.layers.{self.config['num_hidden_layers']}"
            if self.config["num_nextn_predict_layers"]:  # other engines read these copies
                weights[f"{draft}.embed_tokens.weight"] = weights["model.embed_tokens.weight"]
                weights[f"{draft}.shared_head.head.weight"] = weights["lm_head.weight"]
            small["config.json"] = document(self.config)
            tensors.save(folder.model_at(step), weights, small, self.ranks, narrow=True)
        self.ranks.first(lambda: folder.link_model(step))

        loss = (self.records[-1].get("held_out_loss") if step else None) or self._held_out_loss()
        accuracy = None
        if self.config["num_nextn_predict_layers"]:
            prompts = draft_prompts(self.lead, self.held_ids)
            accuracy = self.trainer.draft_accuracy(np.array(prompts, np.int32))
        return {
            "model": str(folder.model),
            "plot": str(folder.plot),
            "steps": step,
            "held_out_text": str(folder.held_out),
            "held_out_tokens": self.held_out[:, len(self.lead) + 1 :].size,
            "held_out_loss": loss,
            "perplexity": math.exp(loss),
            "draft_accuracy": accuracy,
            "losses": [record["loss"] for record in self.records],
        }


def _identity(settings: Settings, origin: Origin, corpus: Corpus) -> dict[str, Any]:
    """What must stay the same for a run to resume. The stream checks the block that it stopped in."""
    sections = {name: asdict(getattr(settings, name)) for name in ("precision", "train", "data")}
    sections["model"] = {"start_from": settings.model.start_from} | origin.config
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    data = {
        "the number of data files": len(corpus.files),
        "the held-out text's checksum": hashlib.sha256(corpus.held_out("\n").encode()).hexdigest()[:16],
    }
    return {key: value for key, value in flat.items() if key not in _FREE} | data


def _progress(record: Record, last: int, tokens: int) -> str:
    names = {"loss": "loss", "draft_loss": "draft", "indexer_loss": "indexer", "held_out_loss": "held-out"}
    losses = "".join(f" | {name} {record[key]:.4f}" for key, name in names.items() if record.get(key))
    minutes = (last - record["step"]) * record["seconds"] / 60
    speed = f"{tokens / record['seconds']:,.0f} tokens/s | {minutes:,.1f} min left"
    return f"step {record['step']:,}/{last:,}{losses} | {speed}"
