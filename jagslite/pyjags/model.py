"""`pyjags.Model`, and the check of a model's syntax."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jagslite import model as native
from jagslite.errors import ConvergenceWarning, UsageError
from jagslite.jit.pointers import Floats
from jagslite.language import parse_text
from jagslite.pyjags.chain_utilities import Samples, mask_missing, merge_consecutive_chains
from jagslite.pyjags.convergence import SamplingState
from jagslite.results.convergence import check_convergence
from jagslite.results.draws import Draws
from jagslite.runtime import arguments
from jagslite.script.monitors import Monitor, Sampler
from jagslite.warning_context import emit_warning

File = str | os.PathLike[str] | None


class Model:
    """A compiled and initialised model, with the interface of `pyjags.Model`.

    Parameters
    ----------
    code : str or bytes, optional
        The model's text.
    data : dict, optional
        Observed values by name. A masked or NaN element is missing. An empty array is ignored.
    init : dict or list of dict, optional
        Initial values for all chains, or for each chain.
    chains : int, default 4
        Number of chains.
    adapt : int or None, default 1000
        Number of adaptation iterations to run at once. None and False mean 0.
    file : path-like, optional
        A file to read the model from, instead of `code`.
    encoding : str, default "utf-8"
        Encoding of `file`, or of `code` if that is bytes.
    generate_data : bool, default True
        Must be true if the model has a data block.
    progress_bar : bool, default True
        Whether a long run shows a progress bar.
    refresh_seconds, threads, chains_per_thread : optional
        Ignored. Chains use every core, which does not change their draws.
    seed : int, optional
        Seed of all chains. Random by default.

    Raises
    ------
    JagsError
        If the model, data, initial values or another argument is invalid.
    """

    def __init__(
        self,
        code: str | bytes | None = None,
        data: Any = None,
        init: Any = None,
        chains: int = 4,
        adapt: int | None = 1000,
        file: File = None,
        encoding: str = "utf-8",
        generate_data: bool = True,
        progress_bar: bool = True,
        refresh_seconds: float | None = None,
        threads: int = 1,
        chains_per_thread: int = 1,
        seed: int | None = None,
    ) -> None:
        text, progress = _read_model_text(code, file, encoding), None if progress_bar else False
        if not generate_data and parse_text(text).data:
            raise UsageError("jagslite always runs the data block, so `generate_data` must be True")
        data, init = _drop_empty_arrays(data), _drop_empty_arrays(init)
        self._model = native.Model(text, data, init, chains, seed, progress=progress)
        self._sampler = Sampler(self._model)
        self.chains = self._model.chains
        self.adapt(int(adapt) if isinstance(adapt, bool) else adapt or 0)

    def __repr__(self) -> str:
        counts = f"chains={self.chains}, variables={len(self.variables)}"
        return f"Model({counts}, iteration={self.iteration}, adapted={self.is_adapted})"

    @property
    def variables(self) -> list[str]:
        """The names of all variables in the model."""
        return list(self._model.graph.arrays)

    @property
    def data(self) -> Samples:
        """The observed arrays by name, masked where unobserved."""
        arrays = self._model.graph.arrays.values()
        return {a.name: mask_missing(a.data.copy()) for a in arrays if a.data is not None}

    @property
    def samplers(self) -> list[list[str]]:
        """The pairs [sampler, nodes], one for each row of the sampling plan."""
        return [[row.sampler, row.nodes] for row in self._model.plan]

    @property
    def is_adapted(self) -> bool:
        """Always true, since adaptation is completed before the first draw."""
        return True

    @property
    def iteration(self) -> int:
        """The number of iterations so far, including those of `adapt`."""
        return self._sampler.iteration

    @property
    def parameters(self) -> list[Samples]:
        """For each chain, the current values of the unobserved stochastic nodes."""
        return self._split_by_chain(self._sampler.get_parameters())

    @property
    def state(self) -> list[Samples]:
        """For each chain, the current values of all variables."""
        return self._split_by_chain(self._model.values(self.variables))

    def _split_by_chain(self, values: Samples) -> list[Samples]:
        return [
            {name: mask_missing(np.atleast_1d(each[chain])) for name, each in values.items()}
            for chain in range(self.chains)
        ]

    def update(self, iterations: int) -> None:
        """Advance every chain without recording draws.

        Parameters
        ----------
        iterations : int
            Number of iterations.

        Raises
        ------
        JagsError
            If `iterations` is not a non-negative integer, or sampling fails.
        """
        self._sampler.update(arguments.validate_count("iterations", iterations, 0))

    def adapt(self, iterations: int) -> bool:
        """Advance every chain, as `update` does. Samplers adapt until the first `sample`.

        Parameters
        ----------
        iterations : int
            Number of iterations.

        Returns
        -------
        bool
            Always true.

        Raises
        ------
        JagsError
            If `iterations` is not a non-negative integer, or sampling fails.
        """
        self.update(iterations)
        return self.is_adapted

    def sample(
        self,
        iterations: int,
        vars: str | Iterable[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
        warn_convergence: bool = False,
    ) -> Samples:
        """Advance every chain and return the monitored values.

        Parameters
        ----------
        iterations : int
            Number of iterations, before thinning.
        vars : str or iterable of str, optional
            Nodes to monitor. All variables by default, and none for `[]`.
        thin : int, default 1
            Keep every `thin`-th iteration.
        monitor_type : {"trace", "mean", "variance"}, default "trace"
            Whether to return the draws, or their mean or variance in each chain.
        warn_convergence : bool, default False
            Whether to emit a `ConvergenceWarning` if the chains have not converged.

        Returns
        -------
        dict of str to ndarray
            Arrays of shape (*node dimensions, draws, chains), masked where an element is undefined.
            A mean or variance has no axis of draws. The dict is empty if `iterations` is 0.

        Raises
        ------
        JagsError
            If a node does not exist, an argument is invalid, or sampling fails.
        """
        names = arguments.validate_names("vars", self.variables if vars is None else vars)
        if arguments.validate_count("iterations", iterations, 0) == 0:
            return {}
        monitors = self.run_monitors(names, iterations, thin, monitor_type)
        if warn_convergence and monitors and monitor_type == "trace":
            fit = Draws({monitor.node: monitor.build_trace() for monitor in monitors})
            if messages := check_convergence(fit):
                emit_warning(" ".join(messages), ConvergenceWarning)
        return {monitor.node: _convert_to_pyjags_layout(monitor) for monitor in monitors}

    def sample_more(
        self,
        iterations: int,
        previous_samples: Samples,
        vars: str | Iterable[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
    ) -> Samples:
        """Continue sampling, and append the new draws to `previous_samples`.

        Parameters
        ----------
        iterations : int
            Number of further iterations, before thinning.
        previous_samples : dict of str to ndarray
            An earlier result of `sample`. It is not modified.
        vars : str or iterable of str, optional
            Nodes to monitor. By default, those of `previous_samples`.
        thin : int, default 1
            Keep every `thin`-th iteration.
        monitor_type : {"trace", "mean", "variance"}, default "trace"
            Whether to return the draws, or their mean or variance in each chain.

        Returns
        -------
        dict of str to ndarray
            The previous draws followed by the new ones.

        Raises
        ------
        JagsError
            As for `sample`, or if the variables differ from those of `previous_samples`.
        """
        names = previous_samples if vars is None else vars
        new_samples = self.sample(iterations, names, thin, monitor_type)
        return merge_consecutive_chains([previous_samples, new_samples])

    def iter_sample(
        self,
        iterations: int = 100_000,
        chunk_size: int = 1000,
        vars: str | Iterable[str] | None = None,
        thin: int = 1,
        monitor_type: str = "trace",
    ) -> Iterator[SamplingState]:
        """Sample in chunks, and yield all draws so far after each.

        Parameters
        ----------
        iterations : int, default 100000
            Maximum number of iterations, before thinning.
        chunk_size : int, default 1000
            Number of iterations in each chunk.
        vars, thin, monitor_type : optional
            As for `sample`.

        Yields
        ------
        SamplingState
            The draws and their diagnostics.

        Raises
        ------
        JagsError
            As for `sample`.
        """
        iterations = arguments.validate_count("iterations", iterations, 0)
        chunk_size = arguments.validate_count("chunk_size", chunk_size, 1)
        names = arguments.validate_names("vars", self.variables if vars is None else vars)
        samples: Samples = {}
        for start in range(0, iterations, chunk_size):
            end = min(start + chunk_size, iterations)
            samples = self.sample_more(end - start, samples, names, thin, monitor_type)
            yield SamplingState(samples, end)

    def run_monitors(
        self, names: Sequence[str], iterations: int, thin: int, kind: str
    ) -> list[Monitor]:
        """Advance every chain, and return a monitor of type `kind` for each of `names`."""
        iterations = arguments.validate_count("iterations", iterations, 1 if names else 0)
        thin = arguments.validate_count("thin", thin, 1)
        monitors = [self._sampler.create_monitor(name, kind, thin) for name in names]
        self._sampler.update(iterations, monitors)
        return monitors


def check_model(
    code: str | bytes | None = None, *, file: File = None, encoding: str = "utf-8"
) -> bool:
    """Check the syntax of a model without compiling it.

    Parameters
    ----------
    code : str or bytes, optional
        The model's text.
    file : path-like, optional
        A file to read the model from, instead of `code`.
    encoding : str, default "utf-8"
        Encoding of `file`, or of `code` if that is bytes.

    Returns
    -------
    bool
        Always true.

    Raises
    ------
    JagsError
        If the model cannot be read or has a syntax error.
    """
    parse_text(_read_model_text(code, file, encoding))
    return True


def _drop_empty_arrays(values: Any) -> Any:
    """Return a mapping, or a list of them, without the entries that have no elements."""
    if isinstance(values, list | tuple):
        return [_drop_empty_arrays(entries) for entries in values]
    if not isinstance(values, Mapping):
        return values
    return {
        name: value
        for name, value in values.items()
        if not (len(value) == 0 if isinstance(value, list | tuple) else np.size(value) == 0)
    }


def _read_model_text(code: str | bytes | None, file: File, encoding: str) -> str:
    try:
        if file is not None:
            return Path(file).read_text(encoding=encoding, errors="replace")
        if code is not None:
            return code.decode(encoding, errors="replace") if isinstance(code, bytes) else code
    except (OSError, LookupError, TypeError) as error:
        raise UsageError(f"cannot read the model: {error}") from None
    raise UsageError("give the model as `code` or as `file`")


def _convert_to_pyjags_layout(monitor: Monitor) -> Floats:
    values = monitor.build_trace().values
    values = values.reshape(*values.shape[:2], *values.shape[2:] or (1,))
    values = np.moveaxis(values, (1, 0), (-2, -1))
    return mask_missing(values if monitor.kind == "trace" else values[..., 0, :])
