"""The rows of the speed table: what is run, and how far ahead of the best peer kp aims to be."""

from dataclasses import dataclass

from kp.measure.speed import Phase


@dataclass(frozen=True)
class Run:
    """Requests that start together. Rows with equal runs are measured once."""

    prompts: tuple[int, ...]  # their lengths
    steps: int = 0  # of decoding

    @property
    def batch(self) -> int:
        return len(self.prompts)

    @property
    def mean_prompt(self) -> int:
        return sum(self.prompts) // self.batch


@dataclass(frozen=True)
class Row:
    model: str
    work: str
    phase: Phase
    run: Run
    target: float

    @property
    def name(self) -> str:
        return f"{self.model}: {self.work}"


def _single(model: str, prompt: int, prefill_target: float, decode_target: float) -> list[Row]:
    run = Run((prompt,), steps=64)
    decode = "decode, batch 1" if prompt == 512 else f"decode after {prompt}"
    return [
        Row(model, f"prefill {prompt}", "prefill", run, prefill_target),
        Row(model, decode, "decode", run, decode_target),
    ]


def _batched(model: str, batch: int, target: float) -> Row:
    return Row(model, f"decode, batch {batch}", "decode", Run((16,) * batch, steps=32), target)


UNEVEN = (5, 19, 33, 60, 87, 113, 131)  # the peers get their mean, 64
UNTUNED = 1.7  # the target on shapes that no kernel was tuned for

ROWS = [
    *_single("v3-slice", 512, 2.0, 1.1),
    *_single("v3-slice", 3000, 2.0, 1.15),
    _batched("v3-slice", 32, 2.5),
    *_single("granite", 512, 2.0, 1.25),
    *_single("granite", 4096, 2.0, 2.0),
    _batched("granite", 32, 2.5),
    _batched("granite", 128, 3.5),
    # Two runs, or the prefill's time would include the decoding of the prompts that end first.
    Row("granite", "prefill, uneven batch 7", "prefill", Run(UNEVEN), UNTUNED),
    Row("granite", "decode, uneven batch 7", "decode", Run(UNEVEN, steps=64), UNTUNED),
    *_single("smollm2", 512, 2.0, 1.25),
    Row("llama3-8b-slice", "prefill 512", "prefill", Run((512,)), UNTUNED),
    _batched("llama3-8b-slice", 32, UNTUNED),
    Row("v2-lite-slice", "prefill 512", "prefill", Run((512,)), UNTUNED),
    _batched("v2-lite-slice", 32, UNTUNED),
]
MODELS = list(dict.fromkeys(row.model for row in ROWS))
