"""A ring buffer of the vectors that a kernel has produced during warm-up."""

from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.mcmc.kernel import allocate_scalar


class History(NamedTuple):
    capacity: int
    row_size: int
    rows: Floats
    row_count: Ints  # including the rows that have been overwritten


def allocate_history(capacity: int, row_size: int) -> History:
    return History(capacity, row_size, np.zeros((capacity, row_size)), allocate_scalar(0))


def get_latest_rows(history: History, max_count: int) -> Floats:
    """Return a copy of the last `max_count` rows, or of as many as there are, oldest first."""
    end = int(history.row_count[0])
    return history.rows[
        np.arange(end - min(max_count, end, history.capacity), end) % history.capacity
    ]


@jit_helper(forceinline=True)
def append_row(history: History) -> Floats:
    """Add a row, and return it for the caller to fill."""
    index = history.row_count[0] % history.capacity
    history.row_count[0] += 1
    row: Floats = offset_pointer(history.rows, index * history.row_size)
    return row
