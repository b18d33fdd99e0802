"""The options that `spike_slab` and `variational` pass to a method of fitting."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from jagslite.selection.inputs import require_argument
from jagslite.selection.problem import Settings

Method = Literal["mcmc", "mean_field"]

_PROGRESS_DELAY_SECONDS = 2


class FitOptions(NamedTuple):
    method: Method
    settings: Settings
    seed: int
    cores: int | None
    progress: bool | None


def validate_method(method: Method | None, default: Method = "mcmc") -> Method:
    """Return `method`, or `default` if it is None."""
    names = get_args(Method)
    require_argument(
        method is None or (isinstance(method, str) and method in names),
        f"`method` must be one of {names}, not {method!r}.",
    )
    return method or default


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or a random one, so that all that is computed from a fit is repeatable."""
    return int(np.random.default_rng().integers(2**63) if seed is None else seed)


def create_progress_bar(total: int | None, unit: str, progress: bool | None) -> Any:
    """Return a bar that, if `progress` is None, appears only on a terminal and after a delay."""
    from tqdm import tqdm

    return tqdm(
        total=total,
        unit=unit,
        leave=False,
        delay=0 if progress else _PROGRESS_DELAY_SECONDS,
        disable=None if progress is None else not progress,
    )
