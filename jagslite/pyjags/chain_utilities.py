"""Operations on the dicts of draws that `Model.sample` returns."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jagslite.errors import UsageError
from jagslite.jit.pointers import Floats

Samples = dict[str, Floats]


def discard_burn_in_samples(samples: Samples, burn_in: int) -> Samples:
    """Return `samples` without the first draws of each chain.

    Parameters
    ----------
    samples : dict of str to ndarray
        A result of `Model.sample`.
    burn_in : int
        Number of draws to discard.

    Returns
    -------
    dict of str to ndarray
        Views of the remaining draws.
    """
    return {name: draws[..., burn_in:, :] for name, draws in samples.items()}


def merge_consecutive_chains(sequence_of_samples: Sequence[Samples]) -> Samples:
    """Concatenate successive runs of the same chains along the axis of draws.

    Parameters
    ----------
    sequence_of_samples : sequence of dict
        Results of `Model.sample`, with the same variables and number of chains.

    Returns
    -------
    dict of str to ndarray
        The concatenated draws.

    Raises
    ------
    JagsError
        If the variables or shapes differ.
    """
    return _concatenate_samples(sequence_of_samples, axis=-2)


def merge_parallel_chains(sequence_of_samples: Sequence[Samples]) -> Samples:
    """Concatenate separate runs along the axis of chains.

    Parameters
    ----------
    sequence_of_samples : sequence of dict
        Results of `Model.sample`, with the same variables and number of draws.

    Returns
    -------
    dict of str to ndarray
        The concatenated draws.

    Raises
    ------
    JagsError
        If the variables or shapes differ.
    """
    return _concatenate_samples(sequence_of_samples, axis=-1)


def extract_final_iteration_from_samples_for_initialization(
    samples: Samples, variable_names: Iterable[str]
) -> list[Samples]:
    """Return the last draw of each chain, in the form that the `init` of a `Model` takes.

    Parameters
    ----------
    samples : dict of str to ndarray
        A result of `Model.sample`.
    variable_names : iterable of str
        The variables to extract.

    Returns
    -------
    list of dict
        The values of each chain, without axes of length 1.

    Raises
    ------
    JagsError
        If a variable is not in `samples`.
    """
    selected = select_variables(samples, variable_names)
    chain_count = min((draws.shape[-1] for draws in selected.values()), default=0)
    return [
        {name: draws[..., -1, chain].squeeze() for name, draws in selected.items()}
        for chain in range(chain_count)
    ]


def select_variables(samples: Mapping[str, Floats], names: Iterable[str] | None) -> Samples:
    """Return the entries `names` of `samples`, or all entries for None."""
    try:
        return {name: samples[name] for name in (samples if names is None else names)}
    except KeyError as error:
        raise UsageError(f"the samples have no variable {error}") from None


def mask_missing(values: Floats) -> Floats:
    missing = np.isnan(values)
    return np.ma.masked_array(values, missing) if missing.any() else values


def _concatenate_samples(parts: Sequence[Mapping[str, Floats]], axis: int) -> Samples:
    parts = [part for part in parts if part]
    try:
        names = {name: None for part in parts for name in part}
        joined = {
            name: np.concatenate([np.ma.filled(p[name], np.nan) for p in parts], axis)
            for name in names
        }
    except (KeyError, ValueError):
        raise UsageError("samples to merge need the same variables, in the same shapes") from None
    return {name: mask_missing(values) for name, values in joined.items()}
