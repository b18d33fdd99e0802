"""`sample` and `resume`, each of which makes a complete run in one call."""

import os
from concurrent.futures import Executor
from typing import Any

from jagslite.model.model_class import LabelLists, Model, Names, Source, get_run
from jagslite.results.fit import Fit
from jagslite.runtime import arguments
from jagslite.runtime.checkpointing import DEFAULT_CHECKPOINT_SECONDS, CheckpointWriter
from jagslite.runtime.compiled_model import Samplers
from jagslite.runtime.sampling import (
    StoppingCriteria,
)
from jagslite.runtime.storage.run_record import WarmupRecord


def sample(
    model: Source,
    data: Any = None,
    monitor: Names = None,
    inits: Any = None,
    chains: int = 4,
    warmup: int = 1000,
    draws: int = 1000,
    thin: int = 1,
    seed: int | None = None,
    cores: int | None = None,
    progress: bool | None = None,
    *,
    labels: LabelLists = None,
    dialect: str = "auto",
    samplers: Samplers = None,
    moments: Names = None,
    ess: float | None = None,
    max_seconds: float | None = None,
    checkpoint: Source | None = None,
    checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS,
    executor: Executor | None = None,
) -> Fit:
    """Compile a BUGS model, warm it up, and draw from its posterior by MCMC.

    Parameters
    ----------
    model : str or path-like
        The model's text in the BUGS language, or the path of a file that holds it.
    data : mapping, DataFrame, path or list of these, optional
        Observations and constants by name; a list is merged. NaN and None are missing values.
        A file may be an R dump, CSV, JSON or another format that `jagslite.data.load` reads.
    monitor : str or iterable of str, optional
        The nodes whose draws are kept: a name, a part such as "b[2,]", or "deviance". By default,
        the `~` variables that have no data.
    inits : mapping, path, list or callable, optional
        Initial values: one source for all chains, a list with one for each chain, or a function
        that returns one and takes nothing or the chain's number, from 1. Nodes that are left out
        get dispersed initial values.
    chains : int, default 4
        The number of independent chains, at most 1,024.
    warmup : int, default 1000
        The number of discarded iterations in which the samplers adapt. A chain that mixes slowly
        in them makes up to 64 transitions in each later iteration, fewer in a large model;
        `Fit.sample_statistics["transition_count"]` shows how many.
    draws : int, default 1000
        The number of draws kept in each chain.
    thin : int, default 1
        The number of iterations per draw.
    seed : int, optional
        A non-negative integer. On one machine and version it gives the same draws whatever
        `cores`, `monitor` and `executor` are. By default every call differs.
    cores : int, optional
        The number of threads, each of which runs entire chains. By default, all cores.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after two seconds.
    labels : mapping of str to list, optional
        Names for the elements of a node, such as {"d": ["placebo", "drug"]}, or a list or None for
        each of its dimensions. They pass to every array that shares the dimension, as those of
        text columns, pandas objects and xarray coordinates do.
    dialect : {"auto", "jags", "openbugs", "nimble"}, default "auto"
        The dialect of BUGS in which the model is written; WinBUGS and MultiBUGS are "openbugs".
        By default it is the one that the files show, or else the only one in which the model
        builds, or else JAGS. `Model.plan` says which was used.
    samplers : {"auto", "gibbs", "tempering"} or mapping of str to str, default "auto"
        "gibbs" uses only Gibbs and slice sampling. "tempering" uses parallel tempering, which can
        cross between modes that the default search misses, for 50 to 200 times the work. A mapping
        such as {"b": "slice"} chooses the sampler of some nodes. `Model.plan` shows the result.
    moments : str or iterable of str, optional
        Nodes of which only each chain's mean and variance are kept, for `Fit.mean` and `Fit.sd`.
    ess : float, optional
        Continue after `draws` draws until every monitored element has an R-hat of at most 1.01
        and this effective sample size, in bulk and in the tails.
    max_seconds : float, optional
        Stop after this time and return the draws so far. Warm-up may take half of it.
    checkpoint : str or path-like, optional
        A file in which to save the run periodically, during warm-up too, and at the end. `resume`
        finishes the run from it.
    checkpoint_seconds : float, default 60
        The time between checkpoints.
    executor : concurrent.futures.Executor, optional
        Runs the chains, for example in a `ProcessPoolExecutor` or on a Dask cluster.

    Returns
    -------
    Fit
        `fit["b"]` is an array of shape (chain, draw, *shape), and `print(fit)` is a summary.
        After Ctrl-C it holds the draws so far.

    Raises
    ------
    ModelSyntaxError
        If `model` is not in the BUGS language.
    ModelError
        If the model does not define a proper posterior that can be sampled.
    DataError
        If `data` or `inits` cannot be read, or are impossible under the model.
    LimitError
        If a limit is exceeded, or the temporary directory has no space for draws beyond 2 GB.
    UsageError
        If another argument is invalid.
    KeyboardInterrupt
        On Ctrl-C before the first draw.

    Warns
    -----
    ConvergenceWarning
        If the draws may not represent the posterior, or `ess` was not reached.
    ModelWarning
        If JAGS and OpenBUGS read the model differently, and nothing shows which is meant.

    Examples
    --------
    >>> text = "model { m ~ dnorm(0, 0.01); for (i in 1:3) { y[i] ~ dnorm(m, 1) } }"
    >>> fit = jagslite.sample(text, data={"y": [1.2, 0.4, 2.1]}, seed=1)
    >>> fit["m"].shape
    (4, 1000)
    """
    criteria = StoppingCriteria(ess, max_seconds)
    checkpoints = CheckpointWriter(checkpoint, checkpoint_seconds)
    warmup = arguments.validate_count("warmup", warmup, 0)
    options: dict[str, Any] = {"cores": cores, "progress": progress, "executor": executor}
    instance = Model(
        model,
        data,
        inits,
        chains,
        seed,
        labels=labels,
        dialect=dialect,
        samplers=samplers,
        **options,
    )
    request = instance._build_request(draws, monitor, thin, moments)
    return instance._warm_up_and_sample(warmup, request, criteria, checkpoints)


def resume(
    fit: Fit | Source,
    draws: int | None = None,
    *,
    ess: float | None = None,
    max_seconds: float | None = None,
    checkpoint: Source | None = None,
    checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS,
    cores: int | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Fit:
    """Continue the chains of a fit, or finish a run from its checkpoint.

    On the machine and build of jagslite that began the run, the result is bit for bit that of an
    uninterrupted run. Another build adapts the samplers again, from the last saved values.

    Parameters
    ----------
    fit : Fit, str or path-like
        A fit, or the path of a saved fit or of a checkpoint, which may be from warm-up.
    draws : int, optional
        The number of draws to add to each chain. By default, those that the run still lacks.
    ess, max_seconds, checkpoint, checkpoint_seconds, cores, progress, executor
        As in `sample`. They are not saved with a run, so give them again.

    Returns
    -------
    Fit
        A new fit with the earlier draws followed by the new ones.

    Raises
    ------
    DataError
        If the file cannot be read or is damaged.
    UsageError
        If `fit` holds only draws, or another argument is invalid.
    ModelError, LimitError
        As in `sample`.
    """
    from jagslite.runtime.storage.loading import read_saved_run

    criteria = StoppingCriteria(ess, max_seconds)
    checkpoints = CheckpointWriter(checkpoint, checkpoint_seconds)
    options: dict[str, Any] = {"cores": cores, "progress": progress, "executor": executor}
    saved = read_saved_run(fit) if isinstance(fit, str | os.PathLike) else fit
    if isinstance(saved, WarmupRecord):
        request = saved.request
        if draws is not None:
            request = request._replace(draws=arguments.validate_count("draws", draws, 1))
        model = Model._from_warmup(saved, **options)
        return model._warm_up_and_sample(saved.warmup, request, criteria, checkpoints)
    record = get_run(saved).record
    request = record.request
    if draws is not None:
        request = request._replace(draws=saved.draws + arguments.validate_count("draws", draws, 0))
    model = Model.from_fit(saved, **options)
    recording = model._create_recording(request, criteria)
    recording.copy_fit(saved, record.sweep_count)
    recording.start_states = record.states.get_replay_states(model._compiled)
    return model._sample_into(recording, criteria, checkpoints)
