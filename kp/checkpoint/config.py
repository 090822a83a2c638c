"""A model's config.json and generation_config.json, behind accessors that validate."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kp.checkpoint.files import read_json
from kp.errors import KpError
from kp.request import SamplingParams

# Rotary settings that older configs keep at the top level.
_LOOSE_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Config:
    """In every accessor, JSON null counts as absent, and a key without a default is required.

    A model that also sees nests its language model's settings. `values` has them at the top.
    """

    values: Mapping[str, Any]
    generation: Mapping[str, Any] = field(default_factory=dict)
    source: str = field(default="config.json", compare=False)  # where errors say that the values are

    def __post_init__(self) -> None:
        if nested := self._get("text_config", dict[str, Any](), "an object", lambda v: type(v) is dict):
            outer = {key: value for key, value in self.values.items() if key != "text_config"}
            inner = {key: value for key, value in nested.items() if key != "model_type" and value is not None}
            object.__setattr__(self, "values", outer | inner)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Config:
        path = Path(folder, "config.json")
        if not os.path.exists(path):
            raise KpError(f"{folder} has no config.json; give a model folder in Hugging Face format.")
        generation = read_json(path.with_name("generation_config.json"), optional=True)
        return cls(read_json(path), generation, str(path))

    @property
    def model_type(self) -> str:
        return self.text("model_type")

    def size(self, key: str, default: int | None = None) -> int:
        return self._get(
            key, default, "a positive whole number below 2**30", lambda v: _is_count(v) and v > 0
        )

    def count(self, key: str, default: int | None = None) -> int:
        return self._get(key, default, "a whole number, 0 or more, below 2**30", _is_count)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a finite number", _is_finite))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: type(v) is str)

    def listed[T](self, key: str, kind: type[T]) -> list[T]:
        """Empty if it is absent."""
        wanted = f"a list of {'strings' if kind is str else 'whole numbers'}"
        return self._get(key, [], wanted, lambda v: type(v) is list and all(type(item) is kind for item in v))

    @property
    def rope(self) -> Config:
        """The rotary settings under their current names, always with rope_type and rope_theta."""
        values: dict[str, Any] = {"rope_type": "default", "rope_theta": 10000.0}
        values |= {key: self.values[key] for key in _LOOSE_ROPE_KEYS if self.values.get(key) is not None}
        for key in ("rope_parameters", "rope_scaling"):  # the second is what users add by hand, so it wins
            section: dict[str, Any] = self._get(key, {}, "one set of rotary settings", _is_flat_object)
            given = {name: value for name, value in section.items() if value is not None}
            if "type" in given:
                given.setdefault("rope_type", given.pop("type"))
            values |= given
        return Config(values, source=f"{self.source} (rotary settings)")

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for source, values in ((self.source, self.values), ("generation_config.json", self.generation)):
            value = values.get("eos_token_id")
            listed = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int for token in listed):
                raise KpError(f"eos_token_id is {value!r} in {source}; set it to a token id or a list.")
            ids.update(token for token in listed if token >= 0)  # some configs write -1 for none
        return frozenset(ids)

    def check_generation(self) -> None:
        try:
            SamplingParams().with_defaults(self.generation)
        except KpError as error:
            raise KpError(f"in {Path(self.source).with_name('generation_config.json')}, {error}") from None

    def _get[T](self, key: str, default: T | None, wanted: str, valid: Callable[[Any], bool]) -> T:
        value: T | None = self.values.get(key)
        if value is None:
            if default is None:
                raise KpError(f"{key} is missing from {self.source}; set it to {wanted}.")
            return default
        if not valid(value):
            raise KpError(f"{key} is {value!r} in {self.source}; set it to {wanted}.")
        return value


def _is_count(value: Any) -> bool:
    """Small enough that the bytes of a matrix with such sides fit in 64 bits."""
    return type(value) is int and 0 <= value < 2**30


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_flat_object(value: Any) -> bool:
    """Settings nested by layer type would otherwise read as the defaults."""
    return isinstance(value, dict) and not any(isinstance(item, dict) for item in value.values())
