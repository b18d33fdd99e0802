"""Fit a model again with the likelihood of some observations removed, or raised to a power.

The observations are removed from the graph and not from the data. So censoring and the zeros trick
need no special case, `mean(y)` keeps its value, and variables are numbered as in the fit.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.errors import Error
from jagslite.graph.arrays import Factor
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import ZERO
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import Distribution
from jagslite.library.specs import DistributionSpec, Parameter
from jagslite.runtime.chain import Chain
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.compiled_model import CompiledModel, ModelSpec
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.observations import get_first_elements
from jagslite.runtime.monitors import Monitors, MonitorSpec
from jagslite.runtime.posterior_checks import check_posterior
from jagslite.runtime.scheduler import ChainScheduler
from jagslite.runtime.shared_model import find_user_specs
from jagslite.runtime.storage.recording import Recording, Request
from jagslite.runtime.tasks import run_tasks
from jagslite.runtime.user_definitions import serialize_definitions
from jagslite.warning_context import collect_warnings

# The chains start at posterior draws, so warm-up has only to tune the samplers.
_CHAIN_COUNT, _WARMUP, _MAX_DRAW_COUNT, _MIN_DRAW_COUNT = 4, 500, 1000, 250
_POOLED_RUN_WARMUP = 1000  # of a run with all the data, whose draws are pooled with the fit's
_MAX_STORED_VALUES = 20_000_000
_LOG_FACTOR = DistributionSpec(
    "log.factor", "A term of the log density", (Parameter("t", "term"),), lambda x, t: t, None
)


class RefitTask(NamedTuple):
    """The observations `removed_terms` are removed, and `tempered_terms` return with `power`."""

    removed_terms: Ints
    tempered_terms: Ints = NO_NODES
    power: float = 0.0
    replicate: int = 0  # gives equal tasks different seeds


class Refitter:
    """Returns draws of the variables of `draws`, or the error that prevents a refit."""

    def __init__(
        self, spec: ModelSpec, draws: DrawTable, keys: Sequence[int], executor: Executor | None
    ) -> None:
        self._spec, self._draws, self._executor = spec, draws, executor
        self._entropy = [key % 2**64 for key in keys]

    def run_refits(self, tasks: Sequence[RefitTask]) -> Iterator[DrawTable | Error]:
        variables, values = self._draws
        indices = np.arange(_CHAIN_COUNT)
        starts = values[indices % len(values), (-1 - indices) * values.shape[1] // _CHAIN_COUNT]
        calls = [(self._spec, task, variables, starts, self._entropy) for task in tasks]
        results: Iterator[Floats | Error] = (_run_refit(*call) for call in calls)
        if self._executor is not None and calls:
            definitions = serialize_definitions(find_user_specs(self._spec.text))
            results = iter(run_tasks(self._executor, _run_refit, calls, definitions))
        return (x if isinstance(x, Error) else DrawTable(variables, x) for x in results)


def _run_refit(
    spec: ModelSpec, task: RefitTask, variables: Ints, starts: Floats, entropy: list[int]
) -> Floats | Error:
    """Return draws of `variables` as (chain, draw, variable), from chains begun at `starts`."""
    identifiers = *task.removed_terms[:1].tolist(), int(task.power * 2**52), task.replicate
    seeds = np.random.SeedSequence([*entropy, *identifiers])
    keys = seeds.generate_state(len(starts), np.uint64).view(np.int64).tolist()
    try:
        with np.errstate(all="ignore"), collect_warnings():  # the fit has given the same ones
            tree = spec.build_tree()
            graph = build_graph(tree, spec.data, spec.key)
            _remove_observations(graph, task)
            samplers = spec.samplers if isinstance(spec.samplers, str) else None
            compiled = CompiledModel(tree, spec.data, samplers, spec.key, spec.dialect, graph)
            warmup = _WARMUP if len(task.removed_terms) else _POOLED_RUN_WARMUP
            return _sample_variables(compiled, variables, starts, keys, warmup)
    except Error as error:
        return error


def _sample_variables(
    compiled: CompiledModel, variables: Ints, starts: Floats, keys: list[int], warmup: int
) -> Floats:
    latent = np.concatenate([NO_NODES, *(f.x.refs.ravel() for f in compiled.joint.latent)])
    is_latent = np.isin(variables, latent)
    initial_values = (
        dict(zip(variables[is_latent].tolist(), start[is_latent].tolist(), strict=True))
        for start in starts
    )
    chains = [
        Chain.from_initial_values(compiled, *pair)
        for pair in zip(keys, initial_values, strict=True)
    ]
    runner, scheduler = ChainRunner(compiled, chains), ChainScheduler(None, False)
    runner.update(warmup, scheduler)
    scheduler.raise_if_interrupted()
    runner.end_adaptation()
    check_posterior(compiled, chains)
    max_draws = _MAX_STORED_VALUES // (len(chains) * max(len(variables), 1))
    thin = math.ceil(_MAX_DRAW_COUNT / max(max_draws, _MIN_DRAW_COUNT))
    request = Request((), (), _MAX_DRAW_COUNT // thin, thin)
    monitors = Monitors(compiled.planner_state, {"": MonitorSpec("", variables)})
    recording = Recording(monitors, request, len(chains), keep_statistics=False)
    runner.record(recording, scheduler)
    scheduler.raise_if_interrupted()
    return np.array(recording.rows)


def _remove_observations(graph: Graph, task: RefitTask) -> None:
    """Change `graph.factors`. The terms are numbered as in `ModelTerms`."""
    pointwise = Joint(graph).build_pointwise_log_likelihood()
    removed: dict[str, list[Ints]] = {}
    tempered, censored, first_term = list[Factor](), [NO_NODES], 0
    for factor, term in sorted(pointwise, key=lambda pair: pair[0].relation.index):
        indices = np.arange(first_term, first_term := first_term + len(factor))
        rows = np.flatnonzero(np.isin(indices, task.removed_terms))
        if not len(rows):
            continue
        part = factor.take(rows)
        removed.setdefault(part.array.name, []).append(get_first_elements(part))
        if part.censoring_bounds:
            censored.append(part.x.refs[part.x.is_symbolic])
        if len(rows := np.flatnonzero(np.isin(indices, task.tempered_terms))):
            x = Expr(graph.dag, np.full(len(rows), ZERO))
            distribution = Distribution(_LOG_FACTOR, [term[rows] * task.power])
            elements = get_first_elements(factor)[rows]
            tempered.append(Factor(part.relation, part.array, elements, x, distribution))
    censored_variables, factors = np.concatenate(censored), []
    for factor in graph.factors:
        elements = np.concatenate([NO_NODES, *removed.get(factor.array.name, ())])
        is_removed = np.isin(get_first_elements(factor), elements)
        is_censored = np.isin(factor.x.refs.reshape(len(factor), -1)[:, 0], censored_variables)
        if factor.distribution.spec.name == "dinterval":
            t = factor.distribution.parameters[0].refs.ravel()
            is_removed |= np.isin(t, censored_variables) & ~factor.x.is_symbolic.ravel()
        if is_censored.any():
            factors.append(replace(factor.take(np.flatnonzero(is_censored)), censoring_bounds=None))
        if not is_removed.all():
            factors.append(factor.take(np.flatnonzero(~is_removed)))
    graph.factors = factors + tempered
