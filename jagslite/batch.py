"""One model, fitted to many data sets."""

import inspect
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

from jagslite import data as data_files
from jagslite.dialects.runjags import load_model_file
from jagslite.errors import Error, UsageError
from jagslite.initialization import initial_values
from jagslite.language.parser import read_model_text
from jagslite.model import Source, sample
from jagslite.results.fit import Fit
from jagslite.runtime import arguments
from jagslite.runtime.sampling import INTERRUPTED_PREFIX
from jagslite.runtime.shared_model import find_user_specs
from jagslite.runtime.tasks import run_tasks
from jagslite.runtime.user_definitions import serialize_definitions
from jagslite.warning_context import CollectedWarnings, collect_warnings, emit_warning


class _Outcome(NamedTuple):
    dataset_index: int
    result: Fit | Error
    warnings: CollectedWarnings  # which the client emits


def sample_each(
    model: Source,
    datasets: Iterable[Any],
    *,
    inits: Any = None,
    chains: int = 4,
    seed: int | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> list[Fit | Error]:
    """Fit one model to each of several data sets.

    Parameters
    ----------
    model : str or path-like
        The model's text, or the path of a file that holds it.
    datasets : iterable
        For each fit, anything that `sample` takes as `data`.
    inits, chains
        As in `sample`. A function given as `inits` is called again for each data set.
    seed : int, optional
        The data set at index k gets the seed `seed + k`. By default every call differs.
    executor : concurrent.futures.Executor, optional
        Runs each fit as one task, by default on one thread and without a progress bar.
    **options
        Any other argument of `sample`, except `data` and `checkpoint`.

    Returns
    -------
    list of Fit or Error
        The fits, in the order of `datasets`. A data set that cannot be fitted has its error
        instead. After Ctrl-C, which also stops the executor's tasks, the list ends at the last
        data set that was finished.

    Raises
    ------
    Error
        If an argument is invalid, or no data set can be fitted.
    KeyboardInterrupt
        On Ctrl-C before any fit is finished.

    Warns
    -----
    JagsliteWarning
        For each error, and as `sample` does. The message gives the index of the data set.
    """
    if (
        not isinstance(datasets, Iterable)
        or isinstance(datasets, str)
        or hasattr(datasets, "items")
    ):
        raise UsageError("`datasets` must be a list, each entry of which is one fit's `data`")
    for name in options:
        if name not in inspect.signature(sample).parameters or name in ("data", "checkpoint"):
            raise UsageError(f"`sample_each` takes no `{name}`")
    chains, seed = (
        arguments.validate_count("chains", chains, 1, arguments.MAX_CHAINS),
        arguments.validate_seed(seed),
    )
    if arguments.validate_executor(executor) is not None:
        options = {"cores": 1, "progress": False, **options}
    for name in {"monitor", "moments"} & options.keys():
        if options[name] is not None:
            options[name] = arguments.validate_names(name, options[name])
    text = read_model_text(model)[0]  # files are read here, since workers may not have them
    load_model_file(model)  # a syntax error is raised before any worker starts

    def build_options(index: int) -> dict[str, Any]:
        chain_inits = initial_values.load_initial_values(inits, chains)
        if seed is None:
            return {"inits": list(map(_add_random_seed, chain_inits)), "chains": chains, **options}
        return {"inits": chain_inits, "chains": chains, "seed": seed + index, **options}

    outcomes: list[_Outcome] = []

    def iterate_calls() -> Iterator[tuple[int, str, data_files.Dataset, dict[str, Any]]]:
        for index, data in enumerate(datasets):
            try:
                yield index, text, data_files.load(data), build_options(index)
            except Error as error:
                outcomes.append(_Outcome(index, _name_dataset(index, error), []))

    stop_cause = ""
    try:
        if executor is None:
            for call in iterate_calls():
                outcomes.append(_fit_dataset(*call))
        else:
            definitions = serialize_definitions(find_user_specs(text))
            run_tasks(
                executor, _fit_dataset, iterate_calls(), definitions, on_success=outcomes.append
            )
    except (KeyboardInterrupt, Error) as error:  # an `Error` here is a failure of the executor
        if not any(isinstance(outcome.result, Fit) for outcome in outcomes):
            raise
        stop_cause = error.cause if isinstance(error, Error) else "the call was interrupted"
    return _report_outcomes(outcomes, stop_cause)


def _report_outcomes(outcomes: list[_Outcome], stop_cause: str) -> list[Fit | Error]:
    """Return the results by index, and emit their warnings. Raise if every result is an error."""
    count = max((outcome.dataset_index + 1 for outcome in outcomes), default=0)
    by_index = {outcome.dataset_index: outcome for outcome in outcomes}
    ordered = [
        by_index.get(index) or _Outcome(index, _name_dataset(index, Error(stop_cause)), [])
        for index in range(count)
    ]
    errors = {k: x.result for k, x in enumerate(ordered) if isinstance(x.result, Error)}
    if errors and len(errors) == count:
        raise errors[0]
    for index, _, warnings in ordered:
        for message, category in warnings:
            emit_warning(f"Data set {index}: {message}", category)
    for index in sorted(errors.keys() & by_index.keys()):
        emit_warning(f"Entry {index} of the result is an error, not a fit: {errors[index]}")
    if stop_cause:
        emit_warning(
            f"Only {count - len(errors)} of the data sets were fitted, since {stop_cause}. The "
            f"result has the first {count} entries, with an error for each that has no fit."
        )
    return [outcome.result for outcome in ordered]


def _add_random_seed(inits: data_files.Dataset) -> data_files.Dataset:
    """Give a chain a random `.RNG.seed` unless it is seeded, so that its task is deterministic."""
    if inits.settings.keys() & {".RNG.seed", ".RNG.state"}:
        return inits
    return replace(inits, settings={**inits.settings, ".RNG.seed": secrets.randbits(128)})


def _name_dataset(index: int, error: Error) -> Error:
    return type(error)(f"in data set {index}, {error.cause}", error.position, error.fix)


def _fit_dataset(
    index: int, text: str, data: data_files.Dataset, options: dict[str, Any]
) -> _Outcome:
    with collect_warnings() as warnings:
        try:
            fit = sample(text, data, **options)
        except Error as error:
            return _Outcome(index, _name_dataset(index, error), warnings)
    if any(message.startswith(INTERRUPTED_PREFIX) for message, _ in warnings):
        raise KeyboardInterrupt
    return _Outcome(index, fit, warnings)
