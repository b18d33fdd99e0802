"""The marginal density in unconstrained coordinates u, for the estimators of its integral."""

import functools
from typing import Protocol

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.constraints import mark_flagged_ancestors
from jagslite.density.latent_nodes import split_simplexes_by_length
from jagslite.density.transform import Transform
from jagslite.ir import operation as op
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext
from jagslite.library.random_variates import MAX_DRAW, MIN_POSITIVE_DRAW
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState
from jagslite.runtime.evidence.batch_evaluation import BatchProgram
from jagslite.runtime.evidence.folding import Folding

_NONCENTERING_DRAW_COUNT = 16
MAX_COORDINATE = 30.0  # for a draw that has rounded to a bound
_MIN_ROUNDED_COORDINATE = 17.0  # tanh(u) is the first transform to round, near 18
# A value has rounded if these two steps outwards give values that differ by under this fraction.
_PROBE_STEPS, _ROUNDING_TOLERANCE = (0.01, 5.0), 1e-15
_MIN_ROUNDED_LOG_RATIO = 600.0  # of the largest component of a simplex to one that may have rounded
_MAX_TAIL_ATTEMPTS = 200
_COST_PER_COORDINATE = 30  # of drawing a proposal, in operands


class BridgeTarget(Protocol):
    """What a proposal and a bridge need of a density. Each array has one entry per coordinate."""

    is_integer: Mask
    array_sizes: Ints
    cost: int

    def compute_log_density(self, u: Floats) -> Floats: ...


class Target:
    """The density of `state`, with its folding and non-centring fitted to posterior `draws`.

    An integer k is spread uniformly over [k, k + 1). `draws` is (chain, draw, chain variable).
    """

    def __init__(self, state: PlannerState, draws: Floats, rng: np.random.Generator) -> None:
        dag, variables = state.dag, state.chain_variables
        self._rng = rng
        self._is_integer_variable = dag.is_integer[variables] != 0
        self._is_positive = (dag.low[variables] == 0) & ~self._is_integer_variable
        self._folding = Folding(state, self._add_jitter(draws))
        continuous = variables[~self._is_integer_variable]
        has_gradient = not mark_flagged_ancestors(state.terms, op.NO_GRADIENT)[continuous].any()
        self._transform = transform = Transform(
            state.latent, state.terms, variables, variables if has_gradient else None
        )
        self._terms = transform.transform_terms(state.terms)
        self._context = ChainContext(np.zeros(len(dag.variables)), int(rng.integers(2**63)))
        self._density = BatchProgram(
            transform.build_program(transform.u, self._terms), self._context
        )
        self._inverse = BatchProgram(Program(transform.inverse, variables), self._context)

        sources = transform.source_variables
        self.is_integer = dag.is_integer[sources] != 0
        self._is_bounded = np.isfinite(dag.get_bounds(sources)).any(axis=0) & ~self.is_integer
        self.is_smooth = ~np.isin(sources, find_nondifferentiable_variables(state, variables))
        self.array_sizes = np.zeros(len(sources), int)  # of the relation that each one is from
        for array in state.latent.split_by_relation(variables):
            self.array_sizes[np.isin(sources, array)] = len(array)
        columns = {source: column for column, source in enumerate(sources.tolist())}
        self._simplexes = [  # the coordinates of each
            [columns[source] for source in row]
            for factor in state.latent.select_factors(variables)
            if factor.distribution.spec.geometry == "simplex"
            for x in split_simplexes_by_length(factor)
            for row in x.refs[:, :-1].tolist()
        ]
        program = self._density.registers.program
        self.cost = program.operand_count + _COST_PER_COORDINATE * len(sources)
        if transform.noncentering:
            rows = draws.reshape(-1, len(variables))
            sample = self.unconstrain(rows[:: max(len(rows) // _NONCENTERING_DRAW_COUNT, 1)])
            registers = self._gradient.registers
            transform.noncentering.fit_likelihood_approximation(self._context, registers, sample)

    @property
    def is_folded(self) -> bool:
        return not self._folding.is_trivial

    @functools.cached_property
    def _gradient(self) -> BatchProgram:
        program = self._transform.build_program(self._transform.u, self._terms, gradient=True)
        return BatchProgram(program, self._context)

    def unconstrain(self, draws: Floats) -> Floats:
        """Return the coordinates of the folded `draws`, whose last axis is the chain variables."""
        points = self._folding.fold(self._add_jitter(draws.reshape(-1, draws.shape[-1])))
        values = np.where(self._is_integer_variable, np.floor(points), points)
        u = self._inverse.evaluate(self._clip_values(values))
        u[:, self.is_integer] = points[:, self._is_integer_variable]
        return self._redraw_rounded_coordinates(u).reshape(*draws.shape[:-1], -1)

    def constrain(self, u: Floats) -> Floats:
        """Return the chain variables at each row of `u`."""
        return self._density.evaluate(u, 1 + len(self._is_integer_variable))[:, 1:]

    def _clip_values(self, values: Floats) -> Floats:
        """Return `values` in the range of an exact draw, which rounds sooner than a transform."""
        return values.clip(np.where(self._is_positive, MIN_POSITIVE_DRAW, -MAX_DRAW), MAX_DRAW)

    def _redraw_rounded_coordinates(self, u: Floats) -> Floats:
        """Redraw the coordinates of values that have rounded to a bound, as under a vague prior."""
        is_extreme = np.isinf(u) | (self._is_bounded & (np.abs(u) > _MIN_ROUNDED_COORDINATE))
        if not is_extreme.any():
            return u
        signs = np.sign(u)
        thresholds = np.where(np.isfinite(u), np.abs(u), 0.0).max(axis=0)
        thresholds = np.where(thresholds > _MIN_ROUNDED_COORDINATE, thresholds, MAX_COORDINATE)
        u = np.where(np.isinf(u), signs * thresholds, u)
        columns = np.arange(u.shape[1])
        # The coordinates of a simplex are relative to its last component, which moves them all.
        for simplex in self._simplexes:
            is_extreme[:, simplex] = False
            logs = np.pad(u[:, simplex], ((0, 0), (0, 1)))
            is_small = logs < logs.max(axis=1, keepdims=True) - _MIN_ROUNDED_LOG_RATIO
            directions = [-1.0 * (columns == k) for k in simplex] + [np.isin(columns, simplex)]
            for component in np.flatnonzero(is_small.any(axis=0)):
                rows = np.flatnonzero(is_small[:, component])
                u[rows] = self._sample_rounded_tail(u[rows], directions[component] * 1.0)
        for k in np.flatnonzero(is_extreme.any(axis=0)):
            rows = np.flatnonzero(is_extreme[:, k])
            u[rows] = self._sample_rounded_tail(u[rows], signs[rows] * (columns == k))
        return u

    def _sample_rounded_tail(self, u: Floats, outwards: Floats) -> Floats:
        """Return `u`, moved along `outwards` by a draw of the density where no value changes.

        There the log density is linear, or concave as for a log-normal prior. Its tangent gives
        an exponential proposal for rejection sampling.
        """
        outwards, output_count = (
            np.broadcast_to(outwards, u.shape),
            1 + len(self._is_integer_variable),
        )
        inner, outer = (
            self._density.evaluate(u + step * outwards, output_count) for step in _PROBE_STEPS
        )
        rates = (inner[:, 0] - outer[:, 0]) / (_PROBE_STEPS[1] - _PROBE_STEPS[0])
        values = self._clip_values(inner[:, 1:]), self._clip_values(outer[:, 1:])
        is_rounded = np.isclose(*values, _ROUNDING_TOLERANCE, 0).all(axis=1)
        rows, result = np.flatnonzero(is_rounded & (rates > 0)), u.copy()
        for _ in range(_MAX_TAIL_ATTEMPTS):
            distances = self._rng.exponential(1 / rates[rows])
            result[rows] = u[rows] + distances[:, None] * outwards[rows]
            tangents = inner[rows, 0] - rates[rows] * (distances - _PROBE_STEPS[0])
            log_ratios = self._density.evaluate(result[rows], 1)[:, 0] - tangents
            if not len(rows := rows[~(np.log(self._rng.random(len(rows))) < log_ratios)]):
                break
        return result

    def compute_log_density(self, u: Floats) -> Floats:
        """Return the log density at each row of `u`, which is -inf where it is undefined."""
        if self._folding.is_trivial:
            values = self._density.evaluate(u, 1)[:, 0]
        else:
            outputs = self._density.evaluate(u, 1 + len(self._is_integer_variable))
            points = outputs[:, 1:]
            points[:, self._is_integer_variable] = u[:, self.is_integer]
            values = outputs[:, 0] + self._folding.compute_log_multiplicity(points)
        return np.where(np.isfinite(values), values + self._terms.offset, -np.inf)

    def compute_gradient(self, u: Floats) -> Floats:
        """Return the gradient of the unfolded log density, with 0 where it is undefined."""
        gradient = self._gradient.differentiate(u)[1]
        return np.where(np.isfinite(gradient), gradient, 0.0)

    def _add_jitter(self, draws: Floats) -> Floats:
        points = draws.copy()
        shape = *draws.shape[:-1], int(self._is_integer_variable.sum())
        points[..., self._is_integer_variable] += self._rng.random(shape)
        return points
