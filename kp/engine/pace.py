"""How much of long prompts a step may take while somebody watches an answer arrive."""

_PAUSE_SECONDS = 0.5
_PAUSE_STEPS = 3  # or as long as this many steps of decoding alone, if the model is that slow
_FEWEST_TOKENS = 16


class Pace:
    """Follows the steps' measured time, which rises with the context."""

    def __init__(self, most_tokens: int) -> None:
        self._most = most_tokens
        self.prompt_tokens = min(4 * _FEWEST_TOKENS, most_tokens)
        self._decode_seconds = 0.0

    def record(self, prompt_tokens: int, seconds: float) -> None:
        if not prompt_tokens:
            self._decode_seconds = seconds
            return
        pause = max(_PAUSE_SECONDS, _PAUSE_STEPS * self._decode_seconds)
        fitting = prompt_tokens * pause / seconds  # too few if the step was short: decoding took part of it
        if seconds > pause or fitting > self.prompt_tokens:
            self.prompt_tokens = min(max(int(fitting), _FEWEST_TOKENS), 2 * self.prompt_tokens, self._most)
