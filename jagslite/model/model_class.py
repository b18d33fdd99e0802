"""`Model`, which compiles, warms up and samples step by step."""

import html
import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

from jagslite.dialects import runjags
from jagslite.dialects.detection import read_model
from jagslite.errors import UsageError
from jagslite.graph.build import check_unused_data
from jagslite.graph.graph import Graph
from jagslite.initialization import initial_values
from jagslite.jit.pointers import Floats
from jagslite.planner.plan import Plan
from jagslite.results.fit import Fit
from jagslite.runtime import arguments
from jagslite.runtime.chain import Chain
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.checkpointing import DEFAULT_CHECKPOINT_SECONDS, CheckpointWriter
from jagslite.runtime.compiled_model import CompiledModel, Samplers
from jagslite.runtime.labels import check_labels, parse_labels
from jagslite.runtime.monitors import get_default_monitors, get_unknown_names
from jagslite.runtime.run import Run
from jagslite.runtime.sampling import (
    WARMUP_TIME_FRACTION,
    StoppingCriteria,
    run_sampling,
    run_warmup,
)
from jagslite.runtime.scheduler import ChainScheduler
from jagslite.runtime.shared_model import SharedModel
from jagslite.runtime.storage.recording import Recording, Request
from jagslite.runtime.storage.run_record import WarmupRecord

Source = str | os.PathLike[str]
Names = str | Iterable[str] | None
LabelLists = Mapping[str, Iterable[Any]] | None


class Model:
    """A model with its data and its chains, which continue from one call to the next.

    Construction compiles the model, chooses its samplers and finds initial values. Call `update`
    to warm up, and then `sample` any number of times.

    Parameters
    ----------
    model, data, inits, chains, seed, labels, dialect, samplers, cores, progress, executor
        As in `jagslite.sample`.

    Raises
    ------
    ModelSyntaxError, ModelError, DataError, LimitError, UsageError
        As in `jagslite.sample`.

    Examples
    --------
    >>> model = jagslite.Model("model { m ~ dnorm(0, 1); y ~ dnorm(m, 1) }", {"y": 1}, seed=1)
    >>> model.update(1000)
    >>> model.sample(500)["m"].shape
    (4, 500)
    """

    def __init__(
        self,
        model: Source,
        data: Any = None,
        inits: Any = None,
        chains: int = 4,
        seed: int | None = None,
        *,
        labels: LabelLists = None,
        dialect: str = "auto",
        samplers: Samplers = None,
        cores: int | None = None,
        progress: bool | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._configure_execution(cores, progress, executor)
        chains = arguments.validate_count("chains", chains, 1, arguments.MAX_CHAINS)
        self._seed = seed = arguments.validate_seed(seed)
        model_file = runjags.load_model_file(model, data)
        tree, dataset = model_file.tree, model_file.data
        inits = model_file.select_inits(inits, chains)
        # A fit reads its data again to predict or save, by when the caller's arrays may differ.
        copies = {name: x.copy() for name, x in dataset.values.items()}
        requested_labels = parse_labels(labels)
        axis_labels = dataset.axis_labels | requested_labels
        dataset = replace(dataset, values=copies, axis_labels=axis_labels)
        chain_inits = initial_values.load_initial_values(inits, chains)
        data_key, *keys = initial_values.derive_chain_keys(seed, chain_inits)
        reading = read_model(tree, dataset, dialect, data_key, chain_inits)
        dataset, graph = reading.data, reading.graph
        check_labels(graph, dataset, requested_labels)
        compiled = CompiledModel(reading.tree, dataset, samplers, data_key, reading.dialect, graph)
        check_unused_data(compiled.graph)
        values = initial_values.map_chain_values(compiled.graph, chain_inits)
        started = [
            Chain.from_initial_values(compiled, *pair) for pair in zip(keys, values, strict=True)
        ]
        self._attach_chains(SharedModel(compiled.spec, compiled), started)

    @classmethod
    def from_fit(
        cls,
        fit: Fit,
        *,
        cores: int | None = None,
        progress: bool | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Return the model of `fit`, with its chains at the fit's last iteration.

        Parameters
        ----------
        fit : Fit
            A result of `sample`, `resume` or `load`. If another build of jagslite made it, each
            chain first adapts for 1,000 uncounted iterations from its last values.
        cores, progress, executor
            As in `jagslite.sample`.

        Returns
        -------
        Model
            A model whose adaptation has ended.

        Raises
        ------
        UsageError
            If `fit` holds only draws, as a prediction does.
        """
        model, run = cls.__new__(cls), get_run(fit)
        model._configure_execution(cores, progress, executor)
        model._seed = run.record.seed
        with run.model.lock:
            chains = run.record.states.restore_adapted_chains(run.model.compiled)
            model._attach_chains(run.model, chains)
        return model

    @classmethod
    def _from_warmup(cls, record: WarmupRecord, **options: Any) -> Self:
        model, shared = cls.__new__(cls), SharedModel(record.spec)
        model._configure_execution(**options)
        model._seed = record.request.seed
        model._attach_chains(shared, record.states.restore_or_restart_chains(shared.compiled))
        return model

    def _configure_execution(self, cores: Any, progress: Any, executor: Any) -> None:
        self._cores = None if cores is None else arguments.validate_count("cores", cores, 1)
        self._progress = arguments.validate_optional_flag("progress", progress)
        self._executor = arguments.validate_executor(executor)

    def _attach_chains(self, shared: SharedModel, chains: list[Chain]) -> None:
        self._shared, self._compiled = shared, shared.compiled
        if self._executor is None:
            self._runner = ChainRunner(self._compiled, chains)
        else:
            from jagslite.runtime.remote import RemoteChainRunner

            self._runner = RemoteChainRunner(shared, chains, self._executor)

    @property
    def graph(self) -> Graph:
        """The model's nodes. `graph["mu[3]"]` describes one, with its parents and children."""
        return self._compiled.graph

    @property
    def plan(self) -> Plan:
        """The table of which sampler updates which nodes, and why."""
        return self._compiled.describe_plan()

    @property
    def chains(self) -> int:
        """The number of chains."""
        return len(self._runner.chains)

    @property
    def iteration(self) -> int:
        """The number of iterations that each chain has run, including warm-up."""
        return self._runner.iteration

    @property
    def adapting(self) -> bool:
        """Whether the samplers still adapt, as they do until the first `sample`."""
        return self._runner.is_adapting

    def __repr__(self) -> str:
        return f"<Model: {self._format_description()}>"

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(self._compiled.tree.text)}</pre>"
        return (
            f"<p>A model with {self._format_description()}.</p>{self.plan._repr_html_()}"
            f"<details><summary>Model text</summary>{text}</details>"
        )

    def _format_description(self) -> str:
        nodes = ", ".join(f"{count:,} {kind}" for kind, count in self.graph.counts().items())
        chains = f"{self.chains} chain{'s' * (self.chains != 1)}"
        return f"{nodes} nodes; {chains} at iteration {self.iteration:,}"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a Model cannot be pickled or copied",
            fix="A fit can be, and `Model.from_fit` continues from it.",
        )

    def values(self, names: Names = None) -> dict[str, Floats]:
        """Return the current values of nodes in each chain.

        Parameters
        ----------
        names : str or iterable of str, optional
            Nodes or parts of them. By default, the unobserved variables that the data inform.

        Returns
        -------
        dict of str to ndarray
            An array of shape (chain, *shape) for each name.

        Raises
        ------
        UsageError
            If the model has no node of one of the names.
        """
        selected = get_unknown_names(self._compiled.joint) if names is None else names
        with self._shared.lock:
            return self._runner.compute_values(arguments.validate_names("names", selected))

    def compute_log_density(self, values: Mapping[str, Any]) -> float | Floats:
        """Return the log prior plus the log likelihood at `values`, with every constant.

        Parameters
        ----------
        values : mapping of str to array-like
            The value of each unknown `~` node. Predictions and censored values may be left out,
            and are then integrated out. Observed and computed elements are ignored. Leading axes,
            such as the (chain, draw) of a fit's arrays, give one result for each point.

        Returns
        -------
        float or ndarray
            log p(values, data), which is -inf outside the support.

        Raises
        ------
        UsageError
            If a value is missing or has the wrong shape, or the model has no node of a name.
        """
        from jagslite.runtime.evidence.point_density import compute_log_density

        with self._shared.lock:
            return compute_log_density(self._compiled, values)

    def update(self, iterations: int) -> None:
        """Advance the chains without keeping draws. Before the first `sample`, this is warm-up.

        Parameters
        ----------
        iterations : int
            The number of iterations of each chain.

        Raises
        ------
        UsageError
            If `iterations` is not a non-negative integer.
        KeyboardInterrupt
            On Ctrl-C. All chains stop at the same iteration, and the model stays usable.
        """
        iterations = arguments.validate_count("iterations", iterations, 0)
        scheduler = self._create_scheduler()
        with self._shared.lock:
            self._runner.update(iterations, scheduler)
        scheduler.raise_if_interrupted()

    def sample(
        self,
        draws: int = 1000,
        monitor: Names = None,
        thin: int = 1,
        *,
        moments: Names = None,
        ess: float | None = None,
        max_seconds: float | None = None,
        checkpoint: Source | None = None,
        checkpoint_seconds: float = DEFAULT_CHECKPOINT_SECONDS,
        check: bool = True,
    ) -> Fit:
        """End adaptation, continue the chains and keep `draws` draws of each.

        Parameters
        ----------
        draws, monitor, thin, moments, ess, max_seconds, checkpoint, checkpoint_seconds
            As in `jagslite.sample`.
        check : bool, default True
            Whether to give a `ConvergenceWarning` if the draws fail the convergence checks.

        Returns
        -------
        Fit
            The draws of this call only.

        Raises
        ------
        ModelError, LimitError, UsageError
            As in `jagslite.sample`.
        """
        criteria = StoppingCriteria(ess, max_seconds)
        checkpoints = CheckpointWriter(checkpoint, checkpoint_seconds)
        request = self._build_request(draws, monitor, thin, moments)
        recording = self._create_recording(request, criteria)
        return self._sample_into(recording, criteria, checkpoints, check)

    def _create_scheduler(self, deadline: float = math.inf) -> ChainScheduler:
        return ChainScheduler(self._cores, self._progress, deadline)

    def _build_request(self, draws: int, monitor: Names, thin: int, moments: Names) -> Request:
        draws = arguments.validate_count("draws", draws, 1)
        thin = arguments.validate_count("thin", thin, 1, arguments.MAX_ITERATIONS // draws)
        averaged = () if moments is None else arguments.validate_names("moments", moments)
        if monitor is None:
            defaults, text = get_default_monitors(self.graph), self._compiled.spec.text
            selected = runjags.select_monitors(text, defaults, self.graph.arrays)
            monitor = [name for name in selected if name not in averaged]
        traced = arguments.validate_names("monitor", monitor)
        if not traced and not averaged:
            raise UsageError("there is nothing to monitor", fix="Name some nodes in `monitor`.")
        averaged = tuple(name for name in averaged if name not in traced)
        return Request(traced, averaged, draws, thin, self._seed)

    def _create_recording(self, request: Request, criteria: StoppingCriteria) -> Recording:
        if criteria.ess and not request.monitor:
            raise UsageError(
                "`ess` needs draws, and this run keeps only moments",
                fix="Name some nodes in `monitor`.",
            )
        with self._shared.lock:
            return Recording.from_request(self._compiled, request, self.chains)

    def _warm_up_and_sample(
        self,
        warmup: int,
        request: Request,
        criteria: StoppingCriteria,
        checkpoints: CheckpointWriter,
    ) -> Fit:
        recording = self._create_recording(request, criteria)  # a bad request fails before warm-up
        scheduler = self._create_scheduler(criteria.get_deadline(WARMUP_TIME_FRACTION))
        run_warmup(self._runner, warmup, request, scheduler, checkpoints)
        return self._sample_into(recording, criteria, checkpoints)

    def _sample_into(
        self,
        recording: Recording,
        criteria: StoppingCriteria,
        checkpoints: CheckpointWriter,
        check: bool = True,
    ) -> Fit:
        scheduler = self._create_scheduler(criteria.get_deadline())
        with self._shared.lock:
            return run_sampling(
                self._shared, self._runner, recording, criteria, scheduler, checkpoints, check
            )


def get_run(fit: Fit) -> Run:
    if not isinstance(fit, Fit) or not isinstance(fit.run, Run):
        raise UsageError("only a fit that `sample` or `load` returned can be continued")
    return fit.run
