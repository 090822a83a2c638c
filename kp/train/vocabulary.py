"""A run's tokenizer files: a published model's, or a small byte-level BPE learnt from the data."""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from kp.checkpoint.files import read_json
from kp.checkpoint.hub import OWN_FILES, locate, matching
from kp.convert.writer import document
from kp.errors import KpError
from kp.text.vocabulary import find_file, read
from kp.train.data import take
from kp.train.documents import Piece

_END = "<|end|>"
_SAMPLE_CHARACTERS = 1024  # for each token of the vocabulary
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"  # a base model only goes on


def copied(model: str) -> dict[str, bytes]:
    folder = locate(model)
    if not find_file(folder):
        raise KpError(f"{model} has no tokenizer.json; set data.tokenizer to a model that has one.")
    names = (name for name in matching(os.listdir(folder), OWN_FILES) if name != "config.json")
    return {name: (folder / name).read_bytes() for name in names}


def learnt(pieces: Iterator[Piece], size: int) -> dict[str, bytes]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((piece.text for piece in take(pieces, size * _SAMPLE_CHARACTERS)), trainer)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": document(config)}


def size(folder: Path) -> int:
    """One more than the largest id of the tokenizer there."""
    path = find_file(folder)
    assert path
    vocabulary = read(path, read_json(folder / "tokenizer_config.json", optional=True))
    # Ordinary tokens are numbered without gaps, and added ones may come before them or after.
    past_added = max(vocabulary.added.values(), default=-1) + 1
    return next(token for token in count(past_added) if not vocabulary.spell(token, first=False))
