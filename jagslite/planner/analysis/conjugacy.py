"""Conjugate full conditional distributions, recognised from the algebra of the density.

An exponential family lists its sufficient statistics Tₖ. If the terms in x are Σₖ ηₖ·Tₖ(x), with
natural parameters η that do not depend on x, then x can be drawn exactly or integrated out
(Diaconis and Ylvisaker 1979).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jagslite import library
from jagslite.density.constraints import are_constraints
from jagslite.density.latent_nodes import split_simplexes_by_length
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, collect_linear_form
from jagslite.ir.expr import Expr, concatenate, primitive, reciprocal, stack
from jagslite.ir.functions import log, log_primitive, require_positive
from jagslite.ir.refs import ONE, ZERO
from jagslite.ir.small_arrays import has_any
from jagslite.jit.pointers import Ints
from jagslite.library.registry import is_user_defined
from jagslite.library.special import (
    digamma,
    digamma_remainder,
    log1p,
    loggam,
    scalar_log_rising_factorial,
)
from jagslite.planner.analysis.cancellation import cancel_like_operands, cancel_like_terms
from jagslite.planner.analysis.index_expansion import expand_random_indices
from jagslite.planner.state import ConditionalDraw, PlannerState

_LARGE_SHAPE = 1e3  # from which a difference of log-gamma values needs an asymptotic series


@dataclass(frozen=True)
class ExponentialFamily:
    name: str
    posterior: str  # the name of a distribution of the library
    priors: tuple[str, ...]  # the distributions whose nodes are tested for this family
    statistics: Callable[[Expr], Expr]  # from x (node, *shape) to T (node, statistic)
    parameters: Callable[[Expr, Expr], list[Expr]]  # from η and x to the posterior's parameters
    log_integral: Callable[..., Expr] | None  # log ∫ exp(η·T(x)) dx, from those parameters
    # That integral divided by the prior's, from the prior's parameters and their increments. It is
    # accurate for any size of prior parameters, unlike the difference of two `log_integral`s.
    log_integral_ratio: Callable[..., Expr] | None


@primitive()
def _digamma_difference(a: float, n: float, digamma_a: float) -> float:
    if a > _LARGE_SHAPE:
        return math.log1p(n / a) + (digamma_remainder(a + n) - digamma_remainder(a))
    return digamma_remainder(a + n) + math.log(a + n) - digamma_a


@primitive(partials=lambda y, a, n, _: [_digamma_difference(a, n, digamma(a)), digamma(a + n), 0.0])
def _log_gamma_difference(a: float, n: float, log_gamma_a: float) -> float:
    return (
        scalar_log_rising_factorial(a, n) if a > _LARGE_SHAPE else math.lgamma(a + n) - log_gamma_a
    )


def _log_rising(a: Expr, n: Expr) -> Expr:
    """Return log Γ(a + n) − log Γ(a). Nodes with one `a` share the evaluation of log Γ(a)."""
    return _log_gamma_difference(a, n, loggam(a))


def _build_wishart_statistics(x: Expr) -> Expr:
    row, column = np.tril_indices(x.shape[1])
    return concatenate([x[:, row, column], library.logdet(x)[:, None]])


def _build_wishart_parameters(eta: Expr, x: Expr) -> list[Expr]:
    """The density is (k − p − 1)/2 · logdet X − tr(RX)/2, and Xᵢⱼ = Xⱼᵢ is one statistic."""
    p = x.shape[1]
    indices = np.zeros((p, p), int)
    indices[np.tril_indices(p)] = np.arange(p * (p + 1) // 2)
    scale = eta[:, np.maximum(indices, indices.T)] * (-1.0 - np.eye(p))
    return [scale, 2.0 * eta[:, -1] + (p + 1.0)]


def _build_inverse_wishart_statistics(x: Expr) -> Expr:
    row, column = np.tril_indices(x.shape[1])
    return concatenate([library.inverse(x)[:, row, column], library.logdet(x)[:, None]])


def _build_inverse_wishart_parameters(eta: Expr, x: Expr) -> list[Expr]:
    """The density is −(k + p + 1)/2 · logdet X − tr(RX⁻¹)/2."""
    return [_build_wishart_parameters(eta, x)[0], -2.0 * eta[:, -1] - (x.shape[1] + 1.0)]


FAMILIES: tuple[ExponentialFamily, ...] = (
    ExponentialFamily(
        "gamma", "dgamma", ("dgamma", "dexp", "dchisqr"),
        statistics=lambda x: stack([log(x), x]),
        parameters=lambda eta, x: [eta[:, 0] + 1.0, -eta[:, 1]],
        log_integral=lambda shape, rate: library.lgamma(shape) - shape * log_primitive(rate),
        log_integral_ratio=lambda a, b, n, s: (
            _log_rising(a, n) - a * log1p(s / b) - n * log(b + s)
        ),
    ),
    ExponentialFamily(
        "beta", "dbeta", ("dbeta", "dunif"),
        statistics=lambda x: stack([log(x), log(1.0 - x)]),
        parameters=lambda eta, x: [eta[:, 0] + 1.0, eta[:, 1] + 1.0],
        log_integral=lambda a, b: library.lgamma(a) + library.lgamma(b) - library.lgamma(a + b),
        log_integral_ratio=lambda a, b, m, n: (
            _log_rising(a, m) + _log_rising(b, n) - _log_rising(a + b, m + n)
        ),
    ),
    ExponentialFamily(
        "Dirichlet", "ddirch", ("ddirch",),
        statistics=log,
        parameters=lambda eta, x: [eta + 1.0],
        log_integral=lambda alpha: library.lgamma(alpha).sum() - library.lgamma(alpha.sum()),
        log_integral_ratio=lambda alpha, n: (
            _log_rising(alpha, n).sum() - _log_rising(alpha.sum(), n.sum())
        ),
    ),
    ExponentialFamily(
        "Wishart", "dwish", ("dwish",),
        statistics=_build_wishart_statistics,
        parameters=_build_wishart_parameters,
        log_integral=None,
        log_integral_ratio=None,
    ),
)  # fmt: skip
FAMILIES += (
    replace(
        FAMILIES[0],
        name="inverse gamma",
        posterior="dinvgamma",
        priors=("dinvgamma",),
        statistics=lambda x: stack([log(x), reciprocal(x)]),
        parameters=lambda eta, x: [-eta[:, 0] - 1.0, -eta[:, 1]],
    ),
    replace(
        FAMILIES[-1],
        name="inverse Wishart",
        posterior="dinvwish",
        priors=("dinvwish",),
        statistics=_build_inverse_wishart_statistics,
        parameters=_build_inverse_wishart_parameters,
    ),
)


@dataclass(frozen=True)
class FullConditional:
    """The exact distribution of a batch of conditionally independent nodes, given all others."""

    family: ExponentialFamily
    x: Expr
    distribution: library.Distribution
    prior: library.Distribution
    remainder: Terms  # the part of the terms in x that does not depend on x once they are expanded

    @property
    def variables(self) -> Ints:
        return np.unique(self.x.refs)

    @property
    def is_integrable(self) -> bool:
        return self.family.log_integral is not None

    def build_draw(self) -> ConditionalDraw:
        variables, first_indices = np.unique(self.x.refs, return_index=True)
        return variables, self.distribution.draw(self.x.shape[0]).refs.ravel()[first_indices]

    def integrate(self, terms: Terms) -> Terms:
        """Return the log of the integral of exp(`terms`) over x."""
        assert self.family.log_integral
        dag, posterior = terms.dag, self.distribution
        others = terms.drop(terms.intersect_mask(dag.mark_descendants(self.variables)))
        if self._has_unknown_prior_shape():
            return cancel_like_terms(others + self.remainder + self._build_log_integral_ratio())
        parts = [self.family.log_integral(*posterior.parameters)]
        if posterior.lower is not None:
            untruncated = library.Distribution(posterior.spec, posterior.parameters)
            parts.append(untruncated.log_mass(posterior.lower, posterior.upper))
        return (others + self.remainder + Terms.from_expressions(dag, parts)).flatten()

    def _has_unknown_prior_shape(self) -> bool:
        """Return whether the prior is an untruncated member of the family, with unknown shapes."""
        if self.prior.spec is not self.distribution.spec or self.distribution.lower is not None:
            return False
        shapes = self.prior.arguments[: 1 if self.family.name.endswith("gamma") else None]
        has_structural_zeros = shapes[0].shape[1:] != self.x.shape[1:]
        return not has_structural_zeros and any(shape.is_symbolic.any() for shape in shapes)

    def _build_log_integral_ratio(self) -> Terms:
        """Return the stable form of the integral, with terms that cancel the prior's normaliser."""
        assert self.family.log_integral_ratio
        dag, parameters = self.x.dag, self.prior.arguments
        pairs = zip(self.distribution.parameters, parameters, strict=True)
        increments = [cancel_like_operands(after - before) for after, before in pairs]
        negated = Terms.from_expressions(dag, [-self.prior.log_density(self.x)])
        is_dependent = negated.intersect_mask(dag.mark_descendants(self.variables))
        ratio = self.family.log_integral_ratio(*parameters, *increments)
        return negated.drop(is_dependent | are_constraints(negated)) + Terms.from_expressions(
            dag, [ratio]
        )


def find_unassigned_conditionals(state: PlannerState) -> list[FullConditional]:
    return find_full_conditionals(state, state.unassigned_variables)


def find_full_conditionals(state: PlannerState, variables: Ints) -> list[FullConditional]:
    """Return the conjugate batches among `variables`. A factor has them for all nodes or none."""
    factors = state.latent.select_factors(variables)
    return [batch for factor in factors for batch in _match_factor(state.terms, factor)]


def _match_factor(terms: Terms, factor: Factor) -> list[FullConditional]:
    family = next((f for f in FAMILIES if factor.distribution.spec.name in f.priors), None)
    if family is None or is_user_defined(factor.distribution.spec.name):
        return []
    batches = split_simplexes_by_length(factor) if family.posterior == "ddirch" else [factor.x]
    matches = [_match_family(terms, family, x, factor.distribution) for x in batches]
    return [match for match in matches if match] if all(matches) else []


def _match_family(
    terms: Terms, family: ExponentialFamily, x: Expr, prior: library.Distribution
) -> FullConditional | None:
    dag, spec = terms.dag, library.find_distribution(family.posterior)
    assert spec
    variables, lower, upper = x.refs.ravel(), None, None
    if spec.rank == 0:
        low, high = dag.get_bounds(variables)
        if low.min() < spec.low or high.max() > spec.high:
            return None
        if low.max() > spec.low or high.min() < spec.high:
            lower, upper = x.wrap_operand(low), x.wrap_operand(high)
    statistics = family.statistics(x).refs
    terms = expand_random_indices(terms.select_dependent(variables), variables)
    rows = terms.assign_rows(np.zeros(len(terms), np.int64))
    form = collect_linear_form(dag, rows, 1, dag.mark_descendants(variables))
    if form is None or has_any(form.first != ONE):
        return None
    dependent, independent = form.take(form.second != ONE), form.take(form.second == ONE)
    statistic_indices = np.full(len(dag), -1)
    statistic_indices[statistics.ravel()] = np.arange(statistics.size)
    if has_any(statistic_indices[dependent.second] < 0):
        return None
    eta = dependent.sum_coefficients(dag, statistic_indices[dependent.second], statistics.size)
    parameters = family.parameters(eta.reshape(x.shape[0], -1), x)
    # Bounds can make a density proper although no member of the family has its parameters.
    if lower is not None and any((require_positive(p).refs != ZERO).any() for p in parameters):
        return None
    remainder = Terms(dag, independent.weight, independent.second, independent.factor, terms.offset)
    return FullConditional(
        family, x, library.Distribution(spec, parameters, lower, upper), prior, remainder
    )
