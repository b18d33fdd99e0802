"""Initial positions: given values as they are, and others dispersed around their support points.

Nothing is drawn from a prior, since vague priors give extreme draws. A move is shortened until it
lowers the log density only moderately.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers, evaluate
from jagslite.density.checks import propriety
from jagslite.density.checks.node_densities import NodeDensities
from jagslite.density.log_density import LogDensity
from jagslite.errors import DataError, Error, ModelError
from jagslite.graph import violations
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.initialization.bound_relaxation import spread_mutually_bounded
from jagslite.initialization.constraint_solvers import (
    ViolationFinder,
    redraw_components,
    solve_linear_constraints,
    sort_arrays,
)
from jagslite.initialization.count_rates import find_low_rates, raise_rates
from jagslite.initialization.dispersion import Dispersion, collect_prior_scales
from jagslite.initialization.feasibility_search import find_feasible_position
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, CycleError
from jagslite.ir.refs import encode_constants
from jagslite.ir.small_arrays import broadcast_array, fill_array, has_any
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.control_variate import THIRD_DERIVATIVE_BOUNDS
from jagslite.planner.state import PlannerState, SamplerKind

_JITTER_SCALES = (1.0, -1.0, 0.3, -0.3, 0.1, 0.02, 0.001)  # the first with a moderate loss is used
_MIN_INITIAL_LOG_DENSITY = -1e8
_MAX_FALLBACK_RELATIONS = 20
_DISPERSION_FRACTIONS = np.array([1.0, -1.0, 0.4, -0.4])
_MIN_LINEAR_VIOLATIONS = 8  # with fewer, the local search is faster than importing a solver
_MAX_INITIAL_ROW_COUNT = 20_000  # of a subsampled regression


class _Start(NamedTuple):
    """One chain that is being initialised. The arrays have an element for each latent variable."""

    context: ChainContext
    given_values: Floats  # NaN where none is given
    is_movable: Mask
    compute_log_density: Callable[[Floats], float]  # also moves the chain to its argument


def _subtract_tolerated_loss(log_density: float, variable_count: int) -> float:
    return log_density - 20 - 2 * variable_count - 0.1 * abs(log_density)


def _build_initial_density(state: PlannerState) -> Expr:
    """Return the log density, estimated from some rows if the regression is subsampled."""
    terms = state.terms
    if any(assignment.kind is SamplerKind.SUBSAMPLING for assignment in state.assignments):
        rows = np.flatnonzero(np.isin(terms.codes, list(THIRD_DERIVATIVE_BOUNDS)))
        if len(rows) > _MAX_INITIAL_ROW_COUNT:
            sample = terms.take(np.random.default_rng(0).choice(rows, _MAX_INITIAL_ROW_COUNT))
            weight = sample.weight * (len(rows) / _MAX_INITIAL_ROW_COUNT)
            terms = terms.drop(rows) + replace(sample, weight=weight)
        if state.dag.retained_arrays:  # the rows may be one node
            from jagslite.library.design_matrices import thin_row_sums

            return thin_row_sums(terms.build_sum() + float(terms.offset), _MAX_INITIAL_ROW_COUNT)
    return terms.build_sum() + float(terms.offset)


def _select_unknown(values: Expr, x: Expr) -> Ints:
    """Return the refs of `values`, broadcast to `x`, at the elements where `x` is unknown."""
    return np.asarray(broadcast_array(values.refs, x.shape)[x.is_symbolic])


def validate_constants(graph: Graph, planner_state: PlannerState) -> None:
    """Raise an error if data or constant parameters are invalid at every position."""
    if not planner_state.terms.offset > -np.inf and (
        violation := violations.find_first_violation(graph.factors)
    ):
        raise violation
    if violation := violations.find_parameter_violation(planner_state.joint.forward):
        raise violation


class Initializer:
    """Finds a position of positive density for each chain, or raises an error that says why not."""

    def __init__(self, graph: Graph, joint: Joint, planner_state: PlannerState) -> None:
        self._graph, self._joint = graph, joint
        self._planner_state, self._dag = planner_state, planner_state.dag
        nodes, constrained = [NO_NODES], [NO_NODES]
        support_points, uncensored_points = [NO_NODES], [NO_NODES]
        for factor in joint.latent:
            distribution = factor.distribution
            nodes.append(factor.x.refs[factor.x.is_symbolic])
            if factor.censoring_bounds and distribution.spec.is_truncatable:
                truncated = distribution.truncate(*factor.censoring_bounds)
                support_points.append(_select_unknown(truncated.build_support_point(), factor.x))
                uncensored_points.append(
                    _select_unknown(distribution.build_support_point(), factor.x)
                )
            else:
                support_points.append(_select_unknown(distribution.build_support_point(), factor.x))
                uncensored_points.append(support_points[-1])
            if distribution.spec.geometry != "free":
                constrained.append(nodes[-1])
        self._variables, first = np.unique(np.concatenate(nodes), return_index=True)
        self._support_points = np.concatenate(support_points)[first]
        if any(factor.censoring_bounds for factor in joint.latent):
            try:
                self._dag.substitute(self._variables, self._variables, self._support_points)
            except CycleError:  # a cut point of `dinterval` follows from the node that it limits
                self._support_points = np.concatenate(uncensored_points)[first]
        self._is_scalar = ~planner_state.dag.build_mask(np.concatenate(constrained))[
            self._variables
        ]
        self._state_indices = self._dag.get_state_indices(self._variables)
        self._low, self._high = self._dag.get_bounds(self._variables)
        self._is_integer = self._dag.are_integer(self._variables)
        self._density = Program(_build_initial_density(planner_state))
        self._dispersion = Dispersion(self._dag, joint.latent, planner_state.chain_variables)
        self._shared_center: Floats | None = None  # of the chains that have no given values

    def initialize_chain(self, context: ChainContext, given: Mapping[int, float]) -> None:
        """Set the state of `context`. `given` maps variables to their initial values."""
        given_values = fill_array(len(self._dag), np.nan, float)
        if given:
            given_values[list(given)] = list(given.values())
        is_dispersed = np.isnan(given_values[self._dispersion.variables])
        given_values = given_values[self._variables]
        is_given = ~np.isnan(given_values)
        is_movable, registers = self._is_scalar & ~is_given, Registers(self._density, context)
        is_rounded = self._is_integer & is_movable
        has_rounded = has_any(is_rounded)

        def compute_log_density(values: Floats) -> float:
            if has_rounded:
                rounded = np.minimum(np.maximum(np.rint(values), self._low), self._high)
                values = np.where(is_rounded, rounded, values)
            context.state[self._state_indices] = values
            log_density: float = registers.run(registers.prologue).item(0)
            return log_density if math.isfinite(log_density) else -math.inf

        start = _Start(context, given_values, is_movable, compute_log_density)
        center = None if has_any(is_given) else self._shared_center
        if center is None:
            center = self._select_center(start)
        if not has_any(is_given):
            self._shared_center = center
        rng = np.random.default_rng(context.key % 2**63)
        self._find_valid_position(start, center, rng)
        if has_any(is_dispersed):
            self._disperse_position(start, is_dispersed, rng)

    def _select_center(self, start: _Start) -> Floats:
        """Return the position around which chains start. It does not depend on the chain's key."""
        given_values, compute_log_density = start.given_values, start.compute_log_density
        center = self._compute_center(given_values)
        center = spread_mutually_bounded(
            self._joint.latent,
            self._variables,
            center,
            start.is_movable,
            start.context,
            compute_log_density,
        )
        center = self._select_fallback_position(center, given_values, compute_log_density)
        log_density = compute_log_density(center)
        rates, low_values = find_low_rates(self._dag, self._joint.latent, start.context.state)
        indices = self._variables.searchsorted(rates)
        is_movable = start.is_movable[indices]
        indices, low_values = indices[is_movable], low_values[is_movable]
        if not len(indices):
            return center
        trial = given_values.copy()
        trial[indices] = low_values
        if compute_log_density(self._compute_center(trial)) == -np.inf:
            self._search_feasible_position(start, np.random.default_rng(0))
        position = start.context.state[self._state_indices]
        position = raise_rates(position, indices, self._high, compute_log_density)
        return position if compute_log_density(position) > log_density else center

    def _find_valid_position(self, start: _Start, center: Floats, rng: np.random.Generator) -> None:
        """Move the chain to a position of positive density, if possible near `center`."""
        context, given_values, is_movable, compute_log_density = start
        variables, state = self._variables, context.state
        noise = (
            rng.uniform(-1, 1, len(variables)) * self._compute_jitter_widths(center) * is_movable
        )
        center_log_density = compute_log_density(center + _JITTER_SCALES[-1] * noise)
        if center_log_density > -np.inf:
            context.central_state = state.copy()
        min_log_density = _subtract_tolerated_loss(center_log_density, len(variables))
        if any(
            compute_log_density(center + scale * noise) > min_log_density
            for scale in _JITTER_SCALES
        ):
            return
        # The support points of a latent Markov sequence are consistent, so they get no jitter.
        compute_log_density(center + noise * ~self._is_integer)
        if self._search_feasible_position(start, rng):
            return
        # This comes last, because tied support points lie on the boundary of an order constraint.
        # With an infinite weight, as in (shape − 1)·log 0, only the support point may be valid.
        searched_state = state.copy()
        if (
            np.isfinite(self._planner_state.terms.weight).all()
            and compute_log_density(center) > -np.inf
        ):
            return
        state[:] = searched_state
        # The density as written identifies the violated constraint better than the rewritten one.
        self._check_constant_violations()
        find_feasible_position(
            LogDensity.from_joint(self._joint).terms,
            self._planner_state.latent.split_by_relation(variables[is_movable]),
            context,
            rng,
        )
        if compute_log_density(state[self._state_indices]) == -np.inf:
            raise self._diagnose_failure(context, variables[~np.isnan(given_values)])

    def _search_feasible_position(self, start: _Start, rng: np.random.Generator) -> bool:
        """Move the chain's variables from their current values; return whether they are valid."""
        plan, context, dag = self._planner_state, start.context, self._dag
        variables = np.intersect1d(self._variables[start.is_movable], plan.chain_variables)
        if not len(plan.terms):
            return False
        finder = ViolationFinder(plan.terms, context)
        sort_arrays(finder, self._split_by_array(variables[dag.is_integer[variables] == 0]))
        solve_linear_constraints(finder, variables, _MIN_LINEAR_VIOLATIONS)
        redraw_components(finder, variables, collect_prior_scales(dag, self._joint.latent), rng)
        groups = plan.latent.split_by_relation(variables)
        if not find_feasible_position(plan.terms, groups, context, rng) and (
            solve_linear_constraints(finder, variables, min_count=1)
        ):
            find_feasible_position(plan.terms, groups, context, rng)
        return start.compute_log_density(context.state[self._state_indices]) > -np.inf

    def _split_by_array(self, variables: Ints) -> list[Ints]:
        """Return the `variables` of each named array, in the order of its elements."""
        is_selected = self._dag.build_mask(variables)
        arrays = dict.fromkeys(factor.array for factor in self._joint.latent)
        return [array.refs[gather_mask(is_selected, array.refs)] for array in arrays]

    def _disperse_position(
        self, start: _Start, is_dispersed: Mask, rng: np.random.Generator
    ) -> None:
        """Make the longest move of the top-level parameters that has a moderate loss."""
        position = start.context.state[self._state_indices]
        indices = self._variables.searchsorted(self._dispersion.variables)
        min_log_density = _subtract_tolerated_loss(start.compute_log_density(position), 0)
        origin, steps = position[indices], rng.uniform(-1, 1, len(indices))
        for moved in self._dispersion.move_values(origin, steps, _DISPERSION_FRACTIONS):
            position[indices] = np.where(is_dispersed, moved, origin)
            if start.compute_log_density(position) > min_log_density:
                return
        position[indices] = origin
        start.compute_log_density(position)

    def _select_fallback_position(
        self, center: Floats, given_values: Floats, compute_log_density: Callable[[Floats], float]
    ) -> Floats:
        """If the density at `center` is extremely low, try 1, as suits exponents and rates."""
        best_log_density = compute_log_density(center)
        if best_log_density > _MIN_INITIAL_LOG_DENSITY:
            return center
        is_large = (
            self._is_scalar
            & ~self._is_integer
            & np.isnan(given_values)
            & (self._low < 1)
            & (center > 2)
        )
        for group in self._planner_state.latent.split_by_relation(self._variables[is_large])[
            :_MAX_FALLBACK_RELATIONS
        ]:
            trial = np.where(np.isin(self._variables, group), 1.0, given_values)
            if (
                log_density := compute_log_density(fallback := self._compute_center(trial))
            ) > best_log_density / 10:
                center, given_values, best_log_density = fallback, trial, log_density
        return center

    def _compute_jitter_widths(self, center: Floats) -> Floats:
        low, high = self._low, self._high
        max_width = np.where(np.isfinite(high - low), np.maximum(np.abs(center) / 10, 1), 1)
        width = np.minimum(np.minimum(center - low, high - center) / 2, max_width)
        # Only `Dispersion` changes the sign of a nonzero support point.
        width = np.where(center == 0, width, np.minimum(width, np.abs(center) / 2))
        return np.where(self._is_integer, np.maximum(width, 0.7), width)

    def _compute_center(self, given_values: Floats) -> Floats:
        """Return the support points, each computed from the values of its parents."""
        dag, variables = self._dag, self._variables
        definitions = np.where(
            np.isnan(given_values), self._support_points, encode_constants(given_values)
        )
        support_points = Expr(dag, dag.substitute(variables, variables, definitions))
        values = support_points.values if support_points.is_constant else evaluate(support_points)
        low, high, is_integer = self._low, self._high, self._is_integer
        values = np.where(np.isfinite(values), values, 0.0)
        margin = np.where(is_integer, 0, np.minimum((high - low) / 2, 1))
        bounded = np.where(
            values <= low, low + margin, np.where(values >= high, high - margin, values)
        )
        return np.where(np.isnan(given_values), bounded, given_values)

    def _check_constant_violations(self) -> None:
        if violation := violations.find_first_violation(self._graph.factors):
            raise violation

    def _diagnose_failure(self, context: ChainContext, given_variables: Ints) -> Error:
        # The message must name a row, of which `self._joint` may have only a summary.
        dag, joint = self._dag, Joint(self._graph) if self._graph.regressions else self._joint
        variables = Expr(dag, dag.variables[: len(context.state)])

        def evaluate_at(x: Expr) -> Floats:
            return evaluate(x, variables, context.state)

        violation = violations.find_first_violation(joint.latent + joint.observed, evaluate_at)
        violation = violation or violations.find_censoring_violation(joint.censored, evaluate_at)
        if violation is None:
            return self._diagnose_marginal_density(context)
        terms = LogDensity.from_joint(joint).terms
        responsible = given_variables[
            dag.mark_ancestors(
                terms.take(~np.isfinite(evaluate_at(terms.build_term_values()))).refs
            )[given_variables]
        ]
        if len(responsible):
            names = ", ".join(
                dict.fromkeys(
                    f"`{f.format_label(0)}`"
                    for f in self._planner_state.latent.select_factors(responsible)
                )
            )
            return DataError(
                f"at the initial values, {violation.cause}",
                violation.position,
                f"Change or leave out the initial value of {names}.",
            )
        fix = (
            violation.fix
            or "No values of the unknown nodes were found that make this "
            "possible. Check the data, or give `inits`."
        )
        return type(violation)(violation.cause, violation.position, fix)

    def _diagnose_marginal_density(self, context: ChainContext) -> Error:
        """Explain a density that is finite as written, but not once nodes are integrated out."""
        joint = self._joint
        if len(flat := propriety.find_flat_variables(joint.latent)):
            model = NodeDensities.from_joint(joint, context.state)
            if divergence := propriety.find_joint_divergence(model, flat):
                return propriety.build_divergence_error(joint.latent, divergence)
        flat_factors = [factor for factor in joint.latent if factor.distribution.spec.is_improper]
        factor = (flat_factors + joint.censored + joint.latent + joint.observed)[0]
        cause = (
            f"the posterior of `{factor.format_label(0)}` is not a proper distribution: its "
            "density is infinite or 0 at every initial value that was tried"
        )
        fix = "Check for flat priors on nodes that the data do not identify."
        return ModelError(cause, factor.relation.position, fix)
