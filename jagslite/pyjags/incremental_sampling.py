"""Sampling until a criterion is met."""

from collections.abc import Callable, Iterable

from jagslite.errors import ConvergenceWarning
from jagslite.pyjags.chain_utilities import Samples, merge_consecutive_chains
from jagslite.pyjags.model import Model
from jagslite.warning_context import emit_warning


def sample_until(
    model: Model,
    criterion: Callable[[Samples, bool], bool],
    previous_samples: Samples | None = None,
    chunk_size: int = 5000,
    max_iterations: int = 250_000,
    vars: str | Iterable[str] | None = None,
    thin: int = 1,
    monitor_type: str = "trace",
    verbose: bool = False,
    iteration_function: Callable[[Samples, bool, int], object] | None = None,
) -> Samples:
    """Sample in chunks until `criterion` is met, or warn after `max_iterations`.

    Parameters
    ----------
    model : Model
    criterion : callable
        ``criterion(samples, verbose)`` returns whether to stop, as an
        `EffectiveSampleSizeCriterion` does.
    previous_samples : dict of str to ndarray, optional
        Draws to extend. They are returned at once if they meet the criterion.
    chunk_size : int, default 5000
        Number of iterations between checks.
    max_iterations : int, default 250000
        Maximum number of further iterations.
    vars, thin, monitor_type : optional
        As for `Model.sample`. By default, `vars` are those of `previous_samples`, if given.
    verbose : bool, default False
        Passed to `criterion`.
    iteration_function : callable, optional
        Called after each chunk, with the draws, the result of `criterion` and the iteration count.

    Returns
    -------
    dict of str to ndarray
        All draws.

    Raises
    ------
    JagsError
        As for `Model.sample_more`.
    """
    samples = previous_samples = previous_samples or {}
    if samples and criterion(samples, verbose):
        return samples
    names = samples if vars is None and samples else vars
    for state in model.iter_sample(max_iterations, chunk_size, names, thin, monitor_type):
        samples = merge_consecutive_chains([previous_samples, state.samples])
        is_satisfied = criterion(samples, verbose)
        if iteration_function:
            iteration_function(samples, is_satisfied, state.iteration)
        if is_satisfied:
            return samples
    emit_warning(f"The criterion is not met after {max_iterations} iterations.", ConvergenceWarning)
    return samples
