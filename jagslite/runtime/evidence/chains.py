"""Variants of a fit's model, and chains that give as many posterior draws as an estimator needs."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from jagslite.errors import Error
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.jit.pointers import Floats, Ints
from jagslite.language.tree import ModelTree
from jagslite.mcmc.tempering import TemperingKernel
from jagslite.runtime.chain import Chain
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.compiled_model import CompiledModel, ModelSpec, Samplers
from jagslite.runtime.draw_loop import BoundMonitors
from jagslite.runtime.evidence import config
from jagslite.runtime.monitors import Monitors, MonitorSpec, flatten_refs, resolve_monitor
from jagslite.runtime.replay import PosteriorDraws
from jagslite.runtime.scheduler import ChainScheduler
from jagslite.runtime.storage.run_record import RunRecord

_CALL_COST = 100  # of one evaluation, in operands
_MAX_CHAIN_COUNT = 16  # more would each give too few of the draws to judge their agreement


@dataclass(frozen=True)
class ModelVariant:
    """`tree` with the data of `spec`, after `edit_graph`. All its graphs have equal variables."""

    tree: ModelTree
    spec: ModelSpec
    edit_graph: Callable[[Graph], None] | None = None

    def build_graph(self) -> Graph:
        graph = build_graph(self.tree, self.spec.data, self.spec.key)
        if self.edit_graph:
            self.edit_graph(graph)
        return graph

    def compile(self, samplers: Samplers = None) -> CompiledModel:
        spec = self.spec
        return CompiledModel(
            self.tree, spec.data, samplers, spec.key, spec.dialect, self.build_graph()
        )


class PosteriorSampler:
    """Adapted chains, which `create_chains` returns when they are first needed.

    `read_saved_draws(variables)` returns existing draws, or None. They are used once.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        create_chains: Callable[[], list[Chain]],
        read_saved_draws: Callable[[Ints], Floats | None] | None = None,
    ) -> None:
        self.compiled, self._create_chains = compiled, create_chains
        self._read_saved_draws = read_saved_draws
        self._chains: list[Chain] = []

    @staticmethod
    def warm_up(
        compiled: CompiledModel,
        rng: np.random.Generator,
        fallback_values: Callable[[], Mapping[int, float]] | None = None,
    ) -> "PosteriorSampler":
        """Return new chains from dispersed values or, if none are valid, `fallback_values()`."""

        def create_chain(key: int) -> Chain:
            if fallback_values is None:
                return Chain.from_initial_values(compiled, key, {})
            with contextlib.suppress(Error):
                return Chain.from_initial_values(compiled, key, {})
            return Chain.from_initial_values(compiled, key, fallback_values())

        keys = rng.integers(2**63, size=config.CHAIN_COUNT).tolist()
        runner = ChainRunner(compiled, list(map(create_chain, keys)))
        scheduler = ChainScheduler(None, None)
        runner.update(config.WARMUP_ITERATION_COUNT, scheduler)
        scheduler.raise_if_interrupted()
        runner.end_adaptation()
        return PosteriorSampler(compiled, lambda: runner.chains)

    @property
    def chains(self) -> list[Chain]:
        self._chains = self._chains or self._create_chains()
        return self._chains

    def estimate_draw_cost(self) -> float:
        """Return the approximate number of operands that one more draw reads."""
        state = self.compiled.planner_state
        transition_count = max(chain.transition_count for chain in self.chains)
        for kernel in state.kernels:
            if isinstance(kernel, TemperingKernel):
                transition_count *= kernel.replica_count * kernel.scan_count
        evaluation_cost = state.terms.count_operands() + _CALL_COST
        return float(config.EVALUATIONS_PER_TRANSITION * transition_count * evaluation_cost)

    def sample_draws(self, variables: Ints, draw_count: int) -> Floats:
        """Return about `draw_count` further draws of `variables`, as (chain, draw, variable)."""
        read_saved_draws, self._read_saved_draws = self._read_saved_draws, None
        if read_saved_draws and (saved := read_saved_draws(variables)) is not None:
            return saved
        monitors = Monitors(self.compiled.planner_state, {"": MonitorSpec("", variables)})
        chains, no_moments = self.chains, np.empty((2, 0))
        bound_monitors = [BoundMonitors(monitors.program, chain.context) for chain in chains]
        draws = np.empty((len(chains), math.ceil(draw_count / len(chains)), len(variables)))

        def record_chunk(index: int, start: int, count: int) -> None:
            rows = draws[index, start:]
            chains[index].record_draws(bound_monitors[index], start, count, 1, rows, no_moments)

        scheduler = ChainScheduler(None, None)
        scheduler.run_chains("sampling", len(chains), draws.shape[1], record_chunk)
        scheduler.raise_if_interrupted()
        return draws

    def sample_latent_values(self) -> dict[int, float]:
        """Return one draw of the latent variables, as initial values."""
        variables = np.unique(
            np.concatenate([f.x.refs[f.x.is_symbolic] for f in self.compiled.joint.latent])
        )
        values = self.sample_draws(variables, 1)[0, -1]
        return dict(zip(variables.tolist(), values.tolist(), strict=True))


def create_fit_sampler(
    model: ModelVariant,
    compiled: CompiledModel,
    record: RunRecord,
    posterior: PosteriorDraws,
    rng: np.random.Generator,
) -> PosteriorSampler:
    """Return the chains of a fit or, if they may have missed a mode, new chains."""
    chain_count = len(posterior.keys)
    draw_count = chain_count * len(record.iterations)

    def read_saved_draws(variables: Ints) -> Floats | None:
        monitors = [resolve_monitor(compiled.graph, compiled.joint, t) for t in record.traces]
        is_monitored = np.isin(
            variables, flatten_refs(dict(zip(record.traces, monitors, strict=True)))
        )
        is_usable = (
            config.DRAW_COUNT <= draw_count <= config.MAX_STORED_VALUE_COUNT / len(variables)
        )
        if not is_usable or not is_monitored.all():
            return None
        draws = posterior.evaluate_consistently(lambda _, source: source.read_draws(variables))
        return draws[:, :: 1 + draw_count // (4 * config.DRAW_COUNT)]

    sampler = PosteriorSampler(
        compiled, lambda: record.states.restore_adapted_chains(compiled), read_saved_draws
    )
    has_mode_search = record.spec.samplers in (None, "auto", "tempering")
    is_warm = record.warmup >= config.WARMUP_ITERATION_COUNT // 2
    if has_mode_search and is_warm and 1 < chain_count <= _MAX_CHAIN_COUNT:
        return sampler
    return PosteriorSampler.warm_up(model.compile(), rng, sampler.sample_latent_values)
