"""The transform between variables x and unconstrained coordinates u, with the density of u.

The coordinates are variables of the chain too, and the density reads the log distance from a bound
directly from u, so no precision is lost near a bound. A variable never equals its bound.
"""

import math

import numpy as np

from jagslite.codegen import strip_mining
from jagslite.codegen.program import Program, Registers
from jagslite.density import moving_bounds
from jagslite.density.bounded_effects import (
    BoundedEffects,
    compute_bound_margin,
    compute_interval_precision,
    keep_inside,
)
from jagslite.density.collinearity import Shear, find_shear
from jagslite.density.group_intercepts import find_intercept_shifts
from jagslite.density.latent_nodes import LatentNodes, split_simplexes_by_length
from jagslite.density.noncentering import (
    PartialNoncentering,
    RandomEffects,
    build_cholesky_factor,
    find_random_effects,
)
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate, primitive, reciprocal
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import (
    exp,
    floor,
    log,
    log_primitive,
    log_sum_exp,
    require_nonnegative,
    require_positive,
    softplus,
    sqrt,
    square,
)
from jagslite.ir.small_arrays import has_any
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.jit.random_streams import ChainContext
from jagslite.library import correlation
from jagslite.library.elementwise import arcsinh
from jagslite.library.matrices import logdet
from jagslite.library.multivariate import get_diagonal

_BOUNDARY_COORDINATE = 30.0  # |u| for an initial value that lies on a bound
# Below this pivot, a posterior is too elongated for the mass matrix that warm-up can estimate.
_MIN_PIVOT = 1e-7


@jit_helper(forceinline=True)
def _move_from_bound(bound: float, sign: float, distance: float) -> float:
    """Return bound + sign·distance, but never the bound, at which the model may be undefined."""
    min_distance = compute_bound_margin(bound)
    return bound + sign * (min_distance if distance < min_distance else distance)


@primitive(partials=lambda x, u, bound, sign: [x - bound, 0.0, 0.0])
def _map_to_half_line(u: float, bound: float, sign: float) -> float:
    return _move_from_bound(bound, sign, vector_math.exp(u))


@primitive(
    hull=(1, 3),
    partials=lambda x, u, low, high: [(x - low) * ((high - x) * reciprocal(high - low)), 0.0, 0.0],
)
def _map_to_interval(u: float, low: float, high: float) -> float:
    distance = (high - low) * vector_math.ilogit(-abs(u))
    return _move_from_bound(high if u > 0.0 else low, -1.0 if u > 0.0 else 1.0, distance)


def _find_pivot_exponents(factor: Factor, terms: Terms) -> Expr | None:
    """Return the exponents of the pivots in an LKJ prior, if `terms` factorise its matrix."""
    if not correlation.is_factorized(factor.x, terms.refs):
        return None
    dag, eta = terms.dag, factor.distribution.arguments[0]
    is_eliminated = dag.mark_ancestors(eta.refs) & ~dag.mark_ancestors(terms.refs)
    if is_eliminated[dag.variables].any():  # η is summed out, and its minimum gives the tail
        low = dag.get_bounds(eta.refs)[0]
        eta = eta.wrap_operand(np.where(low > 0, low, 1.0))
    return correlation.build_pivot_exponents(factor.distribution.spec, eta, factor.x.shape[1])


class Transform:
    """Coordinates `u` for `variables`, and `terms`: those in `variables`, times the Jacobian.

    If `chain_variables` is given, random effects are partially non-centred. With `orthogonalize`,
    group intercepts and nearly collinear coefficients are sheared. `bounds`, found in `terms`,
    become part of the coordinates. `source_variables` has the variable that each coordinate
    replaces, and `inverse` computes u from x.
    """

    def __init__(
        self,
        latent: LatentNodes,
        terms: Terms,
        variables: Ints,
        chain_variables: Ints | None = None,
        orthogonalize: bool = False,
        bounds: moving_bounds.MovingBounds | None = None,
    ) -> None:
        self.dag = dag = latent.dag
        self.variables, self._latent = variables, latent
        self.noncentering: PartialNoncentering | None = None
        self._definitions: list[tuple[Ints, Ints]] = []  # nodes, and their expressions in u
        self._jacobian: list[Expr] = []  # terms of the log Jacobian
        self._coordinates: list[tuple[Ints, Ints, Ints]] = []  # u, its source and its inverse

        for factor in latent.select_factors(variables):
            if factor.distribution.spec.geometry == "simplex":
                for x in split_simplexes_by_length(factor):
                    self._add_simplex(x)
            elif factor.distribution.spec.geometry == "positive_definite":
                self._add_positive_definite(factor.x)
            elif factor.distribution.spec.geometry == "correlation":
                self._add_correlation(factor.x, _find_pivot_exponents(factor, terms))
            elif factor.distribution.spec.geometry == "correlation_factor":
                self._add_correlation_factor(factor.x, _find_pivot_exponents(factor, terms))
        scalars = dag.exclude_nodes(variables, latent.find_jointly_constrained(variables))
        effects, parents = None, NO_NODES
        if bounds:
            self._add_between_bounds(bounds)
            terms, scalars = (
                terms.drop(bounds.constraints),
                dag.exclude_nodes(scalars, bounds.variables),
            )
            # Their coordinates must read no other variable, which could make a cycle.
            parents = np.intersect1d(scalars, bounds.parents)
            scalars = dag.exclude_nodes(scalars, parents)
        if chain_variables is not None and (
            effects := find_random_effects(latent, terms, chain_variables, scalars, variables)
        ):
            self._add_noncentered(effects)
            scalars = dag.exclude_nodes(scalars, effects.variables)
        # The coordinates of observed effects may read the intercepts, which would make a cycle.
        if (
            orthogonalize
            and not (effects and effects.observations)
            and (intercepts := find_intercept_shifts(latent, terms, scalars, variables))
        ):
            self._add_shifted(Expr(dag, intercepts[0]), intercepts[1])
            scalars = dag.exclude_nodes(scalars, intercepts[0])
        continuous = scalars[dag.is_integer[scalars] == 0]
        if orthogonalize and (shear := find_shear(terms, continuous, _MIN_PIVOT)):
            self._add_sheared(shear)
            scalars = dag.exclude_nodes(scalars, shear.variables)
        scalars = np.concatenate([scalars, parents])
        is_integer = dag.is_integer[scalars] != 0
        bound_count = np.isfinite(dag.get_bounds(scalars)).sum(axis=0)
        for mask, add_coordinates in (
            (~is_integer & (bound_count == 0), self._add_real),
            (~is_integer & (bound_count == 1), self._add_half_line),
            (~is_integer & (bound_count == 2), self._add_interval),
            (is_integer, self._add_integer),
        ):
            if has_any(mask):
                add_coordinates(Expr(dag, scalars[mask]))

        columns = map(np.concatenate, zip(*self._coordinates, strict=True))
        self.u, self.source_variables, inverse = columns
        self.inverse = Expr(dag, inverse)
        nodes, definitions = map(np.concatenate, zip(*self._definitions, strict=True))
        self._substitution = nodes, definitions
        self.terms, self._constrained_values = self._substitute(terms.select_dependent(variables))
        self._inverse_program = Program(self.inverse, stores=self.u)

    def build_program(
        self,
        u: Ints,
        terms: Terms,
        row: Ints | None = None,
        row_count: int = 1,
        gradient: bool = False,
    ) -> Program:
        """Return the program with inputs `u`, a subset of the coordinates.

        Its outputs are the sum of `terms` in each `row`, the variables that depend on `u`, and `u`.
        """
        densities, parts = strip_mining.split_into_strips(terms, u, row, row_count)
        values, variables = self._constrained_values, self.variables
        if len(u) < len(self.u):
            is_dependent = gather_mask(self.dag.mark_descendants(u), values)
            values, variables = values[is_dependent], variables[is_dependent]
        outputs = Expr(self.dag, np.concatenate([densities.refs, values, u]))
        return Program(outputs, u, gradient, np.concatenate([variables, u]), parts)

    def mark_long_arrays(self, min_size: int) -> Mask:
        """Return which coordinates belong to a relation with `min_size` of `variables` or more."""
        arrays = self._latent.split_by_relation(self.variables) if len(self.u) >= min_size else []
        variables = np.concatenate([NO_NODES, *(each for each in arrays if len(each) >= min_size)])
        return gather_mask(self.dag.build_mask(variables), self.source_variables)

    def transform_terms(self, terms: Terms) -> Terms:
        """Return all of `terms` as functions of the coordinates, times the Jacobian."""
        return self._substitute(terms)[0]

    def substitute_coordinates(self, x: Expr) -> Expr:
        """Return `x` as a function of the coordinates instead of the variables."""
        refs = self.dag.substitute(x.refs.ravel(), *self._substitution)
        return Expr(self.dag, refs.reshape(x.shape))

    def build_constraining_program(self) -> Program:
        """Return the program that sets the variables of a chain from its coordinates."""
        return Program(Expr(self.dag, self._constrained_values), stores=self.variables)

    def unconstrain_position(self, context: ChainContext) -> None:
        """Set the coordinates of a chain from its variables."""
        registers = Registers(self._inverse_program, context)
        u = registers.run(registers.prologue)
        u = np.where(np.isinf(u), np.sign(u) * _BOUNDARY_COORDINATE, u)
        context.state[self.dag.get_state_indices(self.u)] = u

    def _substitute(self, terms: Terms) -> tuple[Terms, Ints]:
        """Return `terms` with the Jacobian, and the variables, as functions of the coordinates."""
        terms = terms + Terms.from_expressions(self.dag, self._jacobian)
        roots = np.concatenate([terms.refs, self.variables])
        refs = self.dag.substitute(roots, *self._substitution)
        count = len(terms)
        left, right, values = refs[:count], refs[count : 2 * count], refs[2 * count :]
        return Terms(self.dag, terms.weight, left, right, terms.offset).flatten(), values

    def _create_coordinates(self, x: Expr, inverse: Expr) -> Expr:
        u = self.dag.add_variables(x.refs.size)
        self._coordinates.append((u, x.refs.ravel(), inverse.refs.ravel()))
        return Expr(self.dag, u.reshape(x.shape))

    def _define(self, nodes: Expr, definitions: Expr) -> None:
        self._definitions.append((nodes.refs.ravel(), definitions.refs.ravel()))

    def _add_real(self, x: Expr) -> None:
        """x = u."""
        self._define(x, self._create_coordinates(x, x))

    def _add_shifted(self, x: Expr, shift: Expr) -> None:
        """x = u − shift, where `shift` depends only on other variables."""
        self._define(x, self._create_coordinates(x, x + shift) - shift)

    def _add_sheared(self, shear: Shear) -> None:
        """x = Tu, with any bounds on x as constraints."""
        x = Expr(self.dag, shear.variables)
        low, high = self.dag.get_bounds(x.refs)
        u = self.dag.add_variables(len(x.refs))
        # A source is taken to have the bounds of its coordinate's transform, which here has none.
        sources = np.where(np.isfinite(low) | np.isfinite(high), u, x.refs)
        self._coordinates.append((u, sources, shear.invert(x).refs))
        value = shear.apply(Expr(self.dag, u))
        self._define(x, value)
        self._jacobian += [
            require_positive((value - low)[np.isfinite(low)]),
            require_positive((high - value)[np.isfinite(high)]),
        ]

    def _add_between_bounds(self, bounds: moving_bounds.MovingBounds) -> None:
        u = self.dag.add_variables(len(bounds.variables))
        # Each is its own source, as the fixed bounds of x do not describe its transform.
        self._coordinates.append((u, u, moving_bounds.build_inverse(bounds).refs))
        values, jacobian = moving_bounds.build_values(bounds, Expr(self.dag, u))
        self._define(Expr(self.dag, bounds.variables), values)
        self._jacobian += jacobian

    def _add_integer(self, x: Expr) -> None:
        """x = ⌊u⌋, so u is uniform on [x, x + 1)."""
        low, high = self.dag.get_bounds(x.refs)
        value = floor(self._create_coordinates(x, x + 0.5))
        self._define(x, value)
        self._jacobian += [require_nonnegative(value - low), require_nonnegative(high - value)]

    def _add_half_line(self, x: Expr) -> None:
        """x = bound ± exp(u)."""
        low, high = self.dag.get_bounds(x.refs)
        bound, sign = np.where(np.isfinite(low), low, high), np.where(np.isfinite(low), 1.0, -1.0)
        log_distance = log_primitive(sign * x - sign * bound)
        u = self._create_coordinates(x, log_distance)
        self._define(x, _map_to_half_line(u, bound, sign))
        self._define(log_distance, u)
        self._jacobian.append(u)

    def _add_interval(self, x: Expr) -> None:
        """x = low + (high − low)·ilogit(u)."""
        low, high = self.dag.get_bounds(x.refs)
        log_above, log_below = log_primitive(x - low), log_primitive(high - x)
        u, log_width = self._create_coordinates(x, log_above - log_below), np.log(high - low)
        self._define(x, _map_to_interval(u, low, high))
        log_normalizer = softplus(u)
        self._define(log_above, u - log_normalizer + log_width)
        self._define(log_below, log_width - log_normalizer)
        self._jacobian.append(u - 2.0 * log_normalizer + log_width)

    def _add_simplex(self, x: Expr) -> None:
        """uₖ = log(xₖ/x_K), with the Jacobian ∏ₖ xₖ."""
        log_x = log(x)
        u = self._create_coordinates(x[:, :-1], log_x[:, :-1] - log_x[:, -1:])
        padded = concatenate([u, u.wrap_operand(np.zeros(1))])
        log_components = padded - log_sum_exp(padded)[:, None]
        self._define(x, _map_to_half_line(log_components, 0.0, 1.0))
        self._define(log_x, log_components)
        self._jacobian.append(log_components)

    def _add_positive_definite(self, x: Expr) -> None:
        """X = LLᵀ with Lᵢᵢ = exp(uᵢᵢ) and Lᵢⱼ = Lᵢᵢuᵢⱼ, with the Jacobian ∏ᵢ 2·Lᵢᵢ^(p + 1)."""
        p, factor = x.shape[1], build_cholesky_factor(x)
        (i, j), k = np.tril_indices(p, -1), np.arange(p)
        log_scales = self._create_coordinates(x[:, k, k], log_primitive(factor[:, k, k]))
        ratios = self._create_coordinates(x[:, i, j], factor[:, i, j] * reciprocal(factor[:, i, i]))
        unit_triangle = x.wrap_operand(np.broadcast_to(np.eye(p), x.shape))
        unit_triangle.refs[:, i, j] = ratios.refs
        lower = exp(log_scales)[:, :, None] * unit_triangle
        i, j = np.tril_indices(p)
        self._define(x[:, i, j], lower[:, i].dot(lower[:, j]))
        self._jacobian.append((p + 1.0) * log_scales + math.log(2))

    def _add_partial_correlations(
        self, x: Expr, factor: Expr, exponents: Floats, prior_exponents: Expr | None
    ) -> tuple[Expr, Expr]:
        """Return L and log Lᵢᵢ² for i > 0, in u = atanh(z). The Jacobian is ∏ (1 − z²)^`exponents`.

        `factor` is L as a function of `x`, and z are the partial correlations; see `correlation`.
        With `prior_exponents`, those of the pivots Lᵢᵢ² in the prior, the result is regularised and
        only the prior reads the exact pivots.
        """
        p = x.shape[1]
        i, j = np.tril_indices(p, -1)
        remainders = square(factor[:, i]).dot((np.arange(p) > j[:, None]).astype(float))
        u = self._create_coordinates(
            x[:, i, j], arcsinh(factor[:, i, j] * reciprocal(sqrt(remainders)))
        )
        log_complements = correlation.build_log_complements(u)
        log_pivots = log_complements[:, None].dot(1.0 * (i == np.arange(1, p)[:, None]))
        self._jacobian.append(log_complements * exponents[i, j])
        lower = correlation.build_correlation_factor(u, p)
        if prior_exponents is None:
            return lower, log_pivots
        lower, regularized = correlation.regularize_factor(lower, log_pivots)
        self._jacobian.append(prior_exponents * (log_pivots - regularized))
        return lower, regularized

    def _add_correlation(self, x: Expr, prior_exponents: Expr | None) -> None:
        """X = LLᵀ, with the exponents (p − j)/2 for j from 0."""
        p = x.shape[1]
        exponents = 0.5 * (p - np.indices((p, p))[1])
        factor, log_pivots = self._add_partial_correlations(
            x, build_cholesky_factor(x), exponents, prior_exponents
        )
        self._define(logdet(x), log_pivots.sum())  # which x itself would lose to rounding
        i, j = np.tril_indices(p, -1)
        self._define(x[:, i, j], correlation.build_correlation_matrix(factor)[:, i, j])

    def _add_correlation_factor(self, upper: Expr, prior_exponents: Expr | None) -> None:
        """X = Lᵀ, with the exponents (i − j + 1)/2."""
        x = correlation.transpose_matrices(upper)
        rows, columns = np.indices(x.shape[1:])
        factor, log_pivots = self._add_partial_correlations(
            x, x, 0.5 * (rows - columns + 1), prior_exponents
        )
        self._define(log(get_diagonal(x)[:, 1:]), 0.5 * log_pivots)
        self._define(x[x.is_symbolic], factor[x.is_symbolic])

    def _add_noncentered(self, effects: RandomEffects) -> None:
        """x = m + z/√(τ + h), with m and h as in `noncentering`, and within any bounds of x."""
        x, mean, precision = effects.x, effects.mean, effects.precision
        low, high = effects.low, effects.high
        parameters = Expr(self.dag, self.dag.add_variables(3 * x.refs.size).reshape(3, -1))
        g, h, anchored_h = parameters[0], parameters[1], parameters[2]
        if known := effects.observations:
            g, h, anchored_h = g + known.g, h + known.h, anchored_h + known.h
        total_precision = precision + h + compute_interval_precision(low, high)
        variance = reciprocal(total_precision)
        shift, scale = (g - anchored_h * mean) * variance, sqrt(variance)
        start = sum(len(u) for u, _, _ in self._coordinates)
        variables = Expr(self.dag, effects.variables)
        bounded = BoundedEffects(mean + shift, scale, low, high)
        unbounded_z = (x - mean - shift) * reciprocal(scale)
        z = self._create_coordinates(variables, unbounded_z + bounded.build_correction(x))
        standardized, log_derivative = bounded.standardize_effects(z)
        # The prior reads x − μ directly, which x itself would lose to rounding under a tiny scale.
        deviation = Expr(self.dag, (shift + standardized * scale).refs)
        self._define(x - mean, deviation)
        self._define(x, keep_inside(mean + deviation, low, high))
        self._jacobian += [log_derivative, -0.5 * log_primitive(total_precision)]
        if has_any(is_logarithm := x.refs != effects.variables):
            logarithms = (mean + deviation)[is_logarithm]
            minima, maxima = self.dag.get_bounds(effects.variables[is_logarithm])
            values = _map_to_half_line(logarithms, 0.0, 1.0)
            minima = np.where(minima > 0, minima, -np.inf)  # `values` are never 0
            self._define(variables[is_logarithm], keep_inside(values, minima, maxima))
            self._jacobian.append(logarithms)
        indices = slice(start, start + z.refs.size)
        self.noncentering = PartialNoncentering(indices, effects, parameters.refs)
