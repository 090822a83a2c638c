"""Text to token ids and back, from a checkpoint's tokenizer.json."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from kp.checkpoint.files import read_json, read_text
from kp.errors import KpError
from kp.text.template import ChatTemplate

# The two ways in which vocabularies spell raw bytes. SentencePiece has a token for each. Byte-level BPE
# writes printable bytes as themselves, and the others, in order, as the characters from U+0100.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b): b for b in range(256)}


class Tokenizer:
    """Threads may share one."""

    def __init__(self, backend: tokenizers.Tokenizer, template: ChatTemplate, eos_token: str | None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.template = template
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self._backend = backend
        self._special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._bytes: dict[tuple[int, bool], bytes] = {}

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Tokenizer | None":
        path = Path(folder, "tokenizer.json")
        if not path.exists():
            return None
        source = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise KpError(f"{path} is not a tokenizer ({error}); download it again.") from None
        config = read_json(path.with_name("tokenizer_config.json"), optional=True)
        legacy = read_json(path.with_name("special_tokens_map.json"), optional=True)
        special = _named_tokens(legacy) | _named_tokens(config)
        template = ChatTemplate.load(path.parent, config, special)
        return cls(backend, template, special.get("eos_token"))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt, with the special tokens that the tokenizer adds, but never a second BOS."""
        encoding = self._encode(text, add_special_tokens)
        ids: list[int] = encoding.ids
        # The mask marks what was added, not special tokens that the text spells out.
        doubled = encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if doubled else ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        """A conversation, ready for the assistant's turn. The template supplies every special token."""
        text = self.template.render(messages, **template_kwargs)
        ids: list[int] = self._encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """Joins token_bytes, as a stream does.

        The library's decoding cannot be streamed: a bad SentencePiece byte spoils the good ones before it.
        """
        shown = (token for token in ids if self.shows(token, skip_special_tokens))
        return b"".join(self.token_bytes(t, first=not i) for i, t in enumerate(shown)).decode(
            errors="replace"
        )

    def shows(self, token_id: int, skip_special_tokens: bool) -> bool:
        """Whether a token is part of the text. Models pad their vocabulary with ids that spell nothing."""
        if skip_special_tokens and token_id in self._special:
            return False
        return self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """The UTF-8 that a token adds, perhaps part of a character. SentencePiece trims the first one."""
        if (known := self._bytes.get((token_id, first))) is None:
            known = self._bytes[token_id, first] = self._spell(token_id, first)
        return known

    def _spell(self, token_id: int, first: bool) -> bytes:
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

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise KpError(
                f"the prompt holds a lone surrogate, U+{ord(text[error.start]):04X}; send valid Unicode text."
            ) from None
        encoding: tokenizers.Encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return encoding


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, each stored as a string or as an object with a content."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
