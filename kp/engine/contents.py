"""What a config only promises, and a checkpoint's files settle.

Configs often declare a draft layer that was left out, or 4 bits that were widened.
"""

import logging
from typing import NamedTuple

from kp import models
from kp.checkpoint.config import Config
from kp.checkpoint.formats import declared_4_bit
from kp.checkpoint.tensors import Checkpoint
from kp.cpu.load import FORMATS, check_tensors, keeps_4_bits
from kp.ops import Format, Precision
from kp.plan import Shard, Spread
from kp.program import Program

_DTYPES: dict[str, Format] = {"float32": "fp32", "float16": "fp16"}


class Contents(NamedTuple):
    weights: Format
    table: Format  # of the embedding
    mtp: bool  # whether the draft layer is held

    @classmethod
    def expected(cls, config: Config, asked: Precision | None, mtp: bool) -> Contents:
        """Unless more bits are asked for, 4-bit tensors stay as they were trained."""
        trained = asked in (None, "int4") and declared_4_bit(config.values)
        table = _DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")), "bf16")
        return cls._of("trained4" if trained else asked or "int8", table, mtp)

    @classmethod
    def found(
        cls, checkpoint: Checkpoint, config: Config, asked: Precision | None, expected: Program
    ) -> Contents:
        decoder = models.build(config)
        widened = expected.format == "trained4" and not keeps_4_bits(checkpoint, expected)
        table = FORMATS[checkpoint.dtype(decoder.embedding.tensor)]
        drafts = decoder.draft is not None and decoder.draft.token_gain.tensor in checkpoint
        mtp = expected.shard.spread.mtp and drafts
        return cls._of(asked or "int8" if widened else expected.format, table, mtp)

    @classmethod
    def _of(cls, weights: Format, table: Format, mtp: bool) -> Contents:
        return cls(weights, "int8" if weights == "int4" else table, mtp)

    def whole(self, config: Config) -> Program:
        """The model as one worker would run it."""
        return models.build(config).emit(Program(Shard(spread=Spread(mtp=self.mtp)), self.weights))


def check_files(checkpoint: Checkpoint, config: Config, whole: Program) -> None:
    """Refuse files that lack what the program reads, and warn of layers that the config leaves out."""
    check_tensors(checkpoint, whole)
    if (decoder := models.build(config)).stops_short(checkpoint.__contains__):
        logging.getLogger("kp").warning(
            "kp: num_hidden_layers is %d in %s, and the weights have more, which are left out; "
            "unless you meant that, restore the config that came with them.",
            len(decoder.layers),
            config.source,
        )
