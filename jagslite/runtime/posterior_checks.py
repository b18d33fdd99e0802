"""Checks that the density which the chains sample is the posterior that the model states."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jagslite.density.checks import index_bounds, numerical_limits, propriety, support_limits
from jagslite.density.checks.node_densities import (
    Evaluator,
    NodeDensities,
    collect_precisions,
    collect_variables,
)
from jagslite.density.checks.rays import RayScanner, find_exponentials
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.small_arrays import has_all, has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.library.limits import NumericalLimit, find_limited_nodes
from jagslite.planner.planner import build_plan
from jagslite.planner.state import PlannerState
from jagslite.runtime.chain import Chain
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.monitors import Monitors, MonitorSpec

_MIN_ITERATIONS = 50  # before which a chain's position says little about the posterior
_MAX_CHAINS = 8
_MAX_FLAT_VALUE = 1e50  # a scale that has diverged further would make its locations look improper
_LARGE_EXPONENT = 20.0  # a posterior that reaches overflow rarely has a smaller one in every chain
_LARGE_COUNT = 1e8
_MIN_SCREENING_ITERATIONS = 200  # before which a chain's range may not show a heavy tail
_INDEX_BIT_COUNT = 3


def check_posterior(compiled: CompiledModel, chains: Sequence[Chain]) -> None:
    """Raise `ModelError` if `chains` do not sample a proper posterior of the model as written.

    Call it when adaptation ends, before any draw is kept, and again after sampling. The first call
    finds nearly every error; the second covers a short warm-up and a chain that diverges late.
    It changes neither the chains nor later draws, and its result depends only on its arguments.

    Raises
    ------
    ModelError
        If flat priors make the posterior improper, if a random index leaves its array with more
        than negligible probability, or if the posterior reaches a numerical limit.
    """
    if not chains or not (iteration := chains[0].context.iteration):
        return
    checker = _PosteriorChecker(compiled, chains[:_MAX_CHAINS])
    with np.errstate(all="ignore"):
        if propriety.has_improper_prior(compiled.joint.latent):
            checker.check_propriety()
        if iteration >= _MIN_ITERATIONS:
            checker.check_indices()
            if not compiled.planner_state.is_exact:
                checker.check_numerical_limits()
            checker.check_support_limits()


def copy_graph(compiled: CompiledModel) -> Graph:
    """Return a graph with the same variables, as building is deterministic.

    The checks add variables and random streams, which would change later draws.
    """
    return build_graph(compiled.tree, compiled.spec.data, compiled.spec.key)


def compute_latent_values(compiled: CompiledModel, chains: Sequence[Chain]) -> Floats:
    """Return the (chain, variable) values of the latent nodes, also those that the plan removed."""
    latent = collect_variables(compiled.joint.latent)
    indices = compiled.graph.dag.get_state_indices(latent)
    monitors = Monitors(compiled.planner_state, {"": MonitorSpec("", latent)})
    positions = np.full((len(chains), indices.max(initial=-1) + 1), np.nan)
    positions[:, indices] = [monitors.compute_current_values(chain.context) for chain in chains]
    return positions


def _find_support_limits(state: PlannerState) -> list[support_limits.SupportLimit]:
    factors = [*state.joint.latent, *state.joint.forward]
    return support_limits.find_support_limits(factors, state.terms)


class _LimitScreen:
    """A test of the limited nodes of a plan that is much cheaper than a search along rays."""

    def __init__(self, planner_state: PlannerState) -> None:
        self._dag = planner_state.dag
        limits = find_limited_nodes(self._dag, planner_state.terms.refs)
        self.refs = np.concatenate([NO_NODES, *(limit.refs for limit in limits)])
        sizes = [len(limit.refs) for limit in limits]
        self._thresholds = np.sqrt([limit.limit for limit in limits]).repeat(sizes)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._dag, self.refs, np.empty(0))

    def is_far_from_limits(self, lowest: Floats, highest: Floats) -> bool:
        """Return whether each node is below the square root of its limit at corners of a box."""
        # Any two of 8 consecutive variables differ in one of these bits of their indices.
        bits = (np.arange(len(lowest)) >> np.arange(_INDEX_BIT_COUNT)[:, None]) & 1
        for is_high in (True, False, *bits, *(1 - bits)):
            self._evaluator.context.state[: len(lowest)] = np.where(is_high, highest, lowest)
            if not has_all(np.abs(self._evaluator.evaluate()) < self._thresholds):
                return False
        return True


def _find_unbounded_exponentials(planner_state: PlannerState) -> Ints:
    nodes = find_exponentials(planner_state.dag, planner_state.terms.refs)
    return nodes[np.isinf(planner_state.dag.high[nodes])]


class _PosteriorChecker:
    def __init__(self, compiled: CompiledModel, chains: Sequence[Chain]) -> None:
        self._compiled, self._chains = compiled, chains
        self._planner_state, self._latent = compiled.planner_state, compiled.joint.latent

    @functools.cached_property
    def _positions(self) -> Floats:
        return compute_latent_values(self._compiled, self._chains)

    def check_indices(self) -> None:
        if index_bounds.find_unbounded_indices(self._compiled.graph):
            graph = copy_graph(self._compiled)
            index_bounds.IndexSimulation(graph, Joint(graph), self._positions).check()

    def check_support_limits(self) -> None:
        for limit in self._planner_state.run_analysis(_find_support_limits):
            support_limits.check_support_limit(limit, self._iterate_draws(limit.factor.x.refs))

    def _iterate_draws(self, refs: Ints) -> Iterator[Floats]:
        """Yield the (chain, element) values of `refs`: now, and as copies of the chains go on."""
        monitors = Monitors(self._planner_state, {"": MonitorSpec("", refs.ravel())})
        yield np.array([monitors.compute_current_values(chain.context) for chain in self._chains])
        copies = [Chain.from_state(self._compiled, chain.copy_state()) for chain in self._chains]
        while True:
            for chain in copies:
                chain.run_iterations(1)
            yield np.array([monitors.compute_current_values(chain.context) for chain in copies])

    def check_propriety(self) -> None:
        """Search for a divergent integral from the chain whose flat nodes have moved furthest."""
        flat = propriety.find_flat_variables(self._latent)
        indices = self._compiled.graph.dag.get_state_indices(flat)
        chain = int(
            np.nan_to_num(np.log1p(np.abs(self._positions[:, indices]))).sum(axis=1).argmax()
        )
        # Nodes that were integrated out have no finite draw if their precision is singular.
        position = np.where(np.isfinite(self._positions[chain]), self._positions[chain], 1.0)
        position[indices] = np.clip(position[indices], -_MAX_FLAT_VALUE, _MAX_FLAT_VALUE)
        model = NodeDensities.from_joint(Joint(copy_graph(self._compiled)), position)
        divergence = propriety.find_joint_divergence(model, flat)
        if not divergence and len(flat):
            divergence = self._find_marginal_divergence(position, flat)
        if divergence:
            raise propriety.build_divergence_error(self._latent, divergence)

    def _find_marginal_divergence(
        self, position: Floats, flat: Ints
    ) -> propriety.Divergence | None:
        """Search the density that remains once the default plan has integrated nodes out."""
        plan, latent = self._planner_state, collect_variables(self._latent)
        if self._compiled.spec.samplers not in (None, "auto"):
            plan = build_plan(Joint(copy_graph(self._compiled)), {}, gibbs_only=False)
        sampled = np.intersect1d(plan.chain_variables, latent)
        flat = np.intersect1d(flat, sampled)
        # An auxiliary variable, such as a stored predictor, hides the nodes that it depends on.
        if len(flat) and len(plan.chain_variables) == len(sampled) < len(latent):
            return propriety.find_marginal_divergence(plan.terms, position, flat)
        return None

    def check_numerical_limits(self) -> None:
        dag, terms = self._planner_state.dag, self._planner_state.terms
        screen = self._planner_state.run_analysis(_LimitScreen)
        has_range = self._chains[0].context.iteration >= _MIN_SCREENING_ITERATIONS
        chain, exponentials = self._find_large_exponentials()
        if not len(exponentials) and (
            not len(screen.refs) or (has_range and screen.is_far_from_limits(*self._extremes))
        ):
            return
        state = self._chains[chain].context.state
        scalars = collect_variables(
            [f for f in self._latent if f.distribution.spec.geometry == "free"]
        )
        variables = np.intersect1d(self._planner_state.chain_variables, scalars)
        variables = variables[
            dag.mark_ancestors(np.concatenate([exponentials, screen.refs]))[variables]
        ]
        is_large = np.abs(state[dag.get_state_indices(variables)]) > _LARGE_COUNT
        variables = variables[(dag.is_integer[variables] == 0) | is_large]
        if not len(variables):
            return
        log_densities = terms.select_dependent(variables).build_term_values().refs
        scanner = RayScanner(dag, log_densities, state)
        reached = numerical_limits.find_reached_limit(scanner, variables)
        if not reached and has_range:
            reached = numerical_limits.find_visited_limit(scanner, variables, self._extremes)
        precisions = collect_precisions(self._latent)
        precisions = precisions[dag.mark_descendants(exponentials)[precisions]]
        if not reached and len(precisions):
            # Given its random effects a scale can hardly move, so they must shrink with it.
            model = NodeDensities.from_joint(
                Joint(copy_graph(self._compiled)), self._positions[chain]
            )
            model = model.noncenter(rescale=True)
            limit = NumericalLimit(precisions, 1e300, numerical_limits.OVERFLOW)
            scanner = RayScanner(model.dag, model.build_log_densities(), model.position, [limit])
            variables = variables[dag.mark_ancestors(precisions)[variables]]
            variables = np.intersect1d(variables, collect_variables(model.latent))
            reached = numerical_limits.find_reached_limit(scanner, variables)
        if reached:
            raise numerical_limits.build_limit_error(self._latent, reached)

    @functools.cached_property
    def _extremes(self) -> Floats:
        """The lowest and the highest value that each variable has had in any chain."""
        lowest, highest = zip(*(chain.mixing.extremes for chain in self._chains), strict=True)
        return np.array([np.min(lowest, axis=0), np.max(highest, axis=0)])

    def _find_large_exponentials(self) -> tuple[int, Ints]:
        """Return the index of the chain with the largest exponent, and the large `exp` nodes."""
        dag, states = self._planner_state.dag, [chain.context.state for chain in self._chains]
        if not len(nodes := self._planner_state.run_analysis(_find_unbounded_exponentials)):
            return 0, NO_NODES
        indices = dag.get_state_indices(self._planner_state.chain_variables)
        if not any(has_any(np.abs(state[indices]) > _LARGE_EXPONENT / 2) for state in states):
            return 0, NO_NODES
        evaluator, exponents = Evaluator(dag, nodes, states[0]), []
        for state in states:
            evaluator.context.state[: len(state)] = state
            exponents.append(np.nan_to_num(np.abs(np.log(np.abs(evaluator.evaluate())))))
        chain = int(np.max(exponents, axis=1).argmax())
        return chain, nodes[exponents[chain] > _LARGE_EXPONENT]
