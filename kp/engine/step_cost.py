"""What more rows add to the time of a decoding step, as measured."""

import math

import numpy as np
from numpy.typing import NDArray

_OCTAVES = 8  # of rows over requests, up to the most that a step verifies
_PRIOR, _DOUBT = 0.6, 0.25  # of a slope: 1 if time goes as rows, 0 if they are free
_NOISE, _DRIFT = 0.1, 0.005  # in a logarithm of two steps' times; in a slope from one step to the next
_STEEPEST = 0.9  # so that a sure draft is always run, and a wrong estimate cannot last


class StepCost:
    """For one size of batch: the slope of log time over log rows in each octave, under a Kalman filter.

    It learns from the ratio of consecutive steps, which neither the context's length nor the machine's mood
    moves.
    """

    def __init__(self) -> None:
        self._slopes = np.full(_OCTAVES, _PRIOR)
        self._covariance = _DOUBT**2 * (np.eye(_OCTAVES) + 1) / 2  # neighbours are alike
        self.first_slope = _PRIOR

    def relative(self, growth: NDArray[np.float64]) -> NDArray[np.float64]:
        """The time of steps with this many rows for each request, over that of one with one."""
        times: NDArray[np.float64] = np.exp(_spans(growth) @ self._slopes.clip(0, _STEEPEST))
        return times

    def learn(self, before: float, after: float, slower: float) -> None:
        """From one step to the next, growth went from `before` to `after`, and time was multiplied so."""
        first, second = _spans(np.array([before, after]))
        self._covariance += _DRIFT**2 * np.eye(_OCTAVES)
        spread = self._covariance @ (change := second - first)
        variance = change @ spread + _NOISE**2
        limit = 2 * math.sqrt(variance)  # now and then a step is held up
        self._slopes += spread / variance * min(max(math.log(slower) - change @ self._slopes, -limit), limit)
        self._covariance -= np.outer(spread, spread) / variance
        self.first_slope = min(max(self._slopes.item(0), 0), _STEEPEST)


def _spans(growth: NDArray[np.float64]) -> NDArray[np.float64]:
    """[steps, octaves]: how far into each octave each step reaches, in natural logarithms."""
    spans: NDArray[np.float64] = (np.log2(growth)[:, None] - np.arange(_OCTAVES)).clip(0, 1) * math.log(2)
    return spans
