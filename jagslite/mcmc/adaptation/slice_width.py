"""Adaptation of slice widths: an exponential moving average of four times the distance moved.

Two uniform points of a slice are a third of its length apart on average, so the width comes to
exceed a typical slice slightly.
"""

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats

_WIDTH_PER_DISTANCE = 4.0
_MIN_RATE = 0.03  # the average forgets the chain's initial transient
_MAX_WIDTH = 1e100


@jit_helper(forceinline=True)
def adapt_slice_widths(widths: Floats, offsets: Floats, count: int, step_count: int) -> None:
    """Update `widths` after step number `step_count` has moved the chain by `offsets`."""
    rate = max(1.0 / (step_count + 2), _MIN_RATE)
    for k in range(count):
        widths[k] += rate * (min(_WIDTH_PER_DISTANCE * abs(offsets[k]), _MAX_WIDTH) - widths[k])
