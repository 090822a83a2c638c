"""The two kinds of file in which checkpoints keep their vocabulary."""

import base64
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import tokenizers
lazy import tiktoken

from kp.checkpoint.files import read_text
from kp.errors import KpError

# The two ways in which vocabularies spell raw bytes. SentencePiece has a token for each. Byte-level BPE
# writes printable bytes as themselves, and the others, in order, as the characters from U+0100.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}

# How Moonshot splits text before merging: Han, words by their case, three digits, punctuation, white space.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_MOONSHOT_SPLIT = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Longer runs with or without white space are cut, since they overflow the stack of tiktoken's matcher.
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


class Vocabulary(Protocol):
    added: dict[str, int]  # tokens that are matched whole, before text is split
    special: frozenset[int]  # those of them that are not text

    def find(self, token: str) -> int | None: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def spell(self, token_id: int, first: bool) -> bytes:
        """Empty for an id with no token: models pad their vocabulary."""


class JsonVocabulary:
    """tokenizer.json."""

    def __init__(self, path: Path) -> None:
        source = read_text(path)
        try:
            self._backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise KpError(f"{path} is not a tokenizer ({error}); download it again.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added = {token.content: token_id for token_id, token in added.items()}
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)

    def find(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode, this lets go of the GIL, so a long prompt does not hold up the engine's thread.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # The mask marks what was added, not special tokens that the text spells out.
        doubled = encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if doubled else ids

    def spell(self, token_id: int, first: bool) -> bytes:
        text: str = self._backend.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text:
            token = self._backend.id_to_token(token_id) or ""
            if match := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if all(char in _BYTE_OF for char in token):
                return bytes(_BYTE_OF[char] for char in token)
        if not first:
            text = self._backend.decode([token_id, token_id], skip_special_tokens=False)[len(text) :]
        return text.encode()


class TiktokenVocabulary:
    """Kimi's and Moonlight's tiktoken.model: a token in base64 and its id, a line. The config adds others."""

    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        try:
            lines = (line.split() for line in read_text(path).splitlines() if line)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
            added = {int(key): token for key, token in config.get("added_tokens_decoder", {}).items()}
            self.added: dict[str, int] = {token["content"]: key for key, token in added.items()}
            self.special = frozenset(key for key, token in added.items() if token.get("special"))
            self._bytes = {key: data for data, key in ranks.items()}
            self._bytes |= {key: text.encode() for text, key in self.added.items()}
            if len(self._bytes) < len(ranks) + len(added) or any(bytes([b]) not in ranks for b in range(256)):
                raise ValueError("ids repeat, or bytes are missing")
            self._encoding = tiktoken.Encoding(
                path.name, pat_str=_MOONSHOT_SPLIT, mergeable_ranks=ranks, special_tokens=self.added
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise KpError(
                f"{path} and its tokenizer_config.json are not a vocabulary ({error}); download them again."
            ) from None

    def find(self, token: str) -> int | None:
        return self.added.get(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """These models begin with no special token."""
        runs = (range(*run.span(), _LONGEST_RUN)[1:] for run in _LONG_RUN.finditer(text))
        cuts = [0, *(cut for run in runs for cut in run), len(text)]
        return [t for a, b in pairwise(cuts) for t in self._encoding.encode(text[a:b], allowed_special="all")]

    def spell(self, token_id: int, first: bool) -> bytes:
        return self._bytes.get(token_id, b"")


def find_file(folder: Path) -> Path | None:
    paths = folder / "tokenizer.json", folder / "tiktoken.model"
    return next((path for path in paths if path.exists()), None)


def read(path: Path, config: Mapping[str, Any]) -> Vocabulary:
    return JsonVocabulary(path) if path.suffix == ".json" else TiktokenVocabulary(path, config)
