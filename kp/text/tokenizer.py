"""Text to token ids and back."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kp.checkpoint.files import read_json
from kp.errors import KpError
from kp.text.chat import Chat
from kp.text.template import DEEPSEEK_V32, ChatTemplate
from kp.text.vocabulary import Vocabulary, find_file, read


class Tokenizer:
    """Threads may share one."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, eos_token: str | None) -> None:
        self.chat = Chat(template, vocabulary.added)
        self.special = vocabulary.special
        self.eos_token_id = vocabulary.find(eos_token) if eos_token else None
        self._vocabulary = vocabulary
        self._bytes: tuple[dict[int, bytes], ...] = {}, {}  # of later tokens, and of first ones

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Tokenizer | None:
        folder = Path(folder)
        if not (path := find_file(folder)):
            return None
        config = read_json(folder / "tokenizer_config.json", optional=True)
        vocabulary = read(path, config)
        legacy = read_json(folder / "special_tokens_map.json", optional=True)
        special = _named_tokens(legacy) | _named_tokens(config)
        template = ChatTemplate.load(folder, config, special)
        if not template.source and (
            "｜DSML｜" in vocabulary.added
            or read_json(folder / "config.json", optional=True).get("model_type") == "deepseek_v32"
        ):
            template = ChatTemplate(DEEPSEEK_V32, special)
        return cls(vocabulary, template, special.get("eos_token"))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """With the special tokens that the tokenizer adds to a raw prompt, but never a second BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise KpError(
                f"the prompt holds a lone surrogate, U+{ord(text[error.start]):04X}; send valid Unicode text."
            ) from None
        return self._vocabulary.encode(text, add_special_tokens)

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
        return not (skip_special_tokens and token_id in self.special) and bool(self.token_bytes(token_id))

    def token_bytes(self, token_id: int, first: bool = False) -> bytes:
        """The UTF-8 that a token adds, perhaps part of a character. SentencePiece trims the first one."""
        if (known := self._bytes[first].get(token_id)) is None:
            known = self._bytes[first][token_id] = self._vocabulary.spell(token_id, first)
        return known


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, each stored as a string or as an object with a content."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
