"""Recognises log likelihoods of a location (x, y) as the integrands of `detection_grid`.

However a model spells its half-normal detection function, the terms are first rewritten to
exp(q), log(1 − exp q) and log(1 − exp(−exp q)). Each q, and all that is left beside those terms,
must then be a quadratic without a product of x and y.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    LinearForm,
    build_single_ref_rows,
    collect_linear_form,
    multiply_refs,
    sum_by_row,
)
from jagslite.ir.expr import Expr, get_operand, stack
from jagslite.ir.functions import exp, log, log_primitive, require_nonnegative, sqrt, square
from jagslite.ir.refs import ONE, are_nodes, encode_constants
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library import detection_grid
from jagslite.library.special import log1mexp, log1p, log_icloglog
from jagslite.planner.config.individual_effects import IndividualEffectConfig

_KINDS = {
    exp.code: detection_grid.POISSON,
    log1mexp.code: detection_grid.BINOMIAL,
    log_icloglog.code: detection_grid.HAZARD,
}
_POLYNOMIAL_CODES = op.VARIABLE, op.SUM, square.code, sqrt.code
# A constraint 1 − v ≥ 0 is the limit of the factor (1 − v)ⁿ for small n.
_CONSTRAINT_COUNT = 1e-9
_TEST_POINTS = np.r_[[(-1, -1), (1, 1)], np.random.default_rng(0).uniform(-1, 1, (7, 2))]


class Location(NamedTuple):
    """Two variables, and the centre and half widths of the rectangle that they lie in."""

    variables: Ints
    center: Floats
    half_widths: Floats

    def substitute_point(self, x: Expr, point: Floats | tuple[int, int]) -> Expr:
        """Return `x` at `point`, which is in the coordinates of the square [−1, 1]²."""
        values = encode_constants(self.center + self.half_widths * point)
        return Expr(x.dag, x.dag.substitute(x.refs, self.variables, values))


class DetectionIntegrands(NamedTuple):
    """Likelihood i is exp(`log_coefficients[i]`) times the integrand `indices[i]`."""

    log_coefficients: Expr
    indices: Ints
    quadratics: Expr  # (integrand, coefficient)
    detector_quadratics: Expr
    kinds: Ints
    counts: Floats  # (integrand, detector)


class _UnsupportedFormError(Exception):
    pass


def _require(condition: Mask | bool) -> None:
    if not np.all(condition):
        raise _UnsupportedFormError


def _collect_form(x: Expr, location: Location) -> LinearForm:
    active = x.dag.mark_descendants(location.variables)
    form = collect_linear_form(x.dag, build_single_ref_rows(x.refs), len(x.refs), active)
    if form is None:
        raise _UnsupportedFormError
    return form.take(form.weight != 0)


def _find_dependent_nodes(x: Expr, location: Location) -> Ints:
    return np.flatnonzero(x.dag.mark_descendants(location.variables) & x.dag.mark_ancestors(x.refs))


def _build_log_of_product(weights: Floats, factors: Expr) -> Expr:
    """Return log(`weights` · `factors`), provided that this product cannot be negative."""
    signed = Expr(factors.dag, (factors * np.sign(weights)).refs)
    _require(signed.dag.get_bounds(signed.refs)[0] >= 0)
    return log(signed) + np.log(np.abs(weights))


def _split_exponential(x: Expr, location: Location) -> tuple[Mask, Floats, LinearForm]:
    """Return where `x` is k + weight·factor·exp(…), the number k, and the entries of those exp."""
    dag, form, count = x.dag, _collect_form(x, location), len(x.refs)
    is_number = (form.second == ONE) & (form.factor == ONE)
    is_exponential = (form.first == ONE) & (dag.get_codes(form.second) == exp.code)
    matches = np.bincount(form.row, is_exponential + 2 * ~(is_number | is_exponential), count) == 1
    numbers = np.bincount(form.row[is_number], form.weight[is_number], count)
    entries = np.flatnonzero(is_exponential & matches[form.row])
    return matches, numbers[matches], form.take(entries[np.argsort(form.row[entries])])


def _rewrite_nodes(
    x: Expr, location: Location, code: int, rewrite: Callable[[Expr, Location], tuple[Mask, Expr]]
) -> Expr:
    """Replace the nodes of operation `code`, where `rewrite` of their operands has a result."""
    nodes = _find_dependent_nodes(x, location)
    if not len(nodes := nodes[x.dag.code[nodes] == code]):
        return x
    matches, definitions = rewrite(get_operand(Expr(x.dag, nodes)), location)
    return Expr(x.dag, x.dag.substitute(x.refs, nodes[matches], definitions.refs))


def _rewrite_log(operand: Expr, location: Location) -> tuple[Mask, Expr]:
    """log(c·exp q) = log c + q, and log(1 − c·exp q) = log1mexp(log c + q)."""
    dag, (matches, numbers, form) = operand.dag, _split_exponential(operand, location)
    _require(np.isin(numbers, (0, 1)))
    log_v = _build_log_of_product(form.weight * (1 - 2 * numbers), Expr(dag, form.factor))
    log_v = log_v + get_operand(Expr(dag, form.second))
    return matches, Expr(dag, np.where(numbers == 1, log1mexp(log_v).refs, log_v.refs))


def _rewrite_constraint(slack: Expr, location: Location) -> tuple[Mask, Expr]:
    """Accept 1 − c·exp q ≥ 0 for c ≤ 1. A larger c would put a kink into a likely integrand."""
    matches, numbers, form = _split_exponential(slack, location)
    scale = Expr(slack.dag, form.factor) * -form.weight
    _require((numbers == 1) & (slack.dag.get_bounds(scale.refs)[1] <= 1))
    return matches, _rewrite_log(slack, location)[1] * _CONSTRAINT_COUNT


def _rewrite_hazard(operand: Expr, location: Location) -> tuple[Mask, Expr]:
    """log1mexp(−c·exp q) = log_icloglog(log c + q)."""
    dag, (matches, numbers, form) = operand.dag, _split_exponential(operand, location)
    _require(numbers == 0)
    log_scale = _build_log_of_product(-form.weight, Expr(dag, form.factor))
    return matches, log_icloglog(log_scale + get_operand(Expr(dag, form.second)))


def _sum_entries(x: Expr, form: LinearForm, row_count: int) -> Expr:
    dag = x.dag
    products = multiply_refs(dag, form.factor, multiply_refs(dag, form.first, form.second))
    return sum_by_row(dag, form.row, encode_constants(form.weight), products, row_count)


def _extract_quadratics(x: Expr, location: Location) -> Expr:
    """Return the coefficients of the quadratics `x`, along a new axis.

    The form is tested at generic points, with a generic value for each operand that does not
    depend on the location, so it holds for all values of those.
    """
    dag, nodes = x.dag, _find_dependent_nodes(x, location)
    _require(np.isin(dag.code[nodes], _POLYNOMIAL_CODES))
    lengths = dag.count_operands(nodes)
    positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    operands = dag.get_operands(np.repeat(nodes, lengths), positions)
    others = np.setdiff1d(operands[are_nodes(operands)], nodes)
    generic = encode_constants(np.random.default_rng(0).uniform(1, 2, len(others)))
    specimen = Expr(dag, dag.substitute(x.refs, others, generic))
    values = np.array([location.substitute_point(specimen, p).values for p in _TEST_POINTS])
    design = np.column_stack([np.ones(len(_TEST_POINTS)), _TEST_POINTS, _TEST_POINTS**2])
    residuals = values - design @ (np.linalg.pinv(design) @ values)
    _require(np.abs(residuals) <= 1e-8 * np.abs(values).max(axis=0))

    center, coefficients = location.substitute_point(x, (0, 0)), []
    for point in np.eye(2):
        above, below = (location.substitute_point(x, sign * point) for sign in (1, -1))
        coefficients += [0.5 * above + 0.5 * below - center, 0.5 * above - 0.5 * below]
    return stack([*coefficients, center])


def _extract_detector_quadratics(log_v: Expr, location: Location) -> Expr:
    """Keep the constant terms out of the differences, since a rate of 0 makes them −inf."""
    form, count = _collect_form(log_v, location), len(log_v.refs)
    varying, constant = (
        _sum_entries(log_v, form.take(mask), count)
        for mask in (form.second != ONE, form.second == ONE)
    )
    refs = _extract_quadratics(varying, location).refs
    refs[:, -1] = (Expr(log_v.dag, refs[:, -1].copy()) + constant).refs
    return Expr(log_v.dag, refs)


def _expand_likelihoods(
    x: Expr, location: Location, config: IndividualEffectConfig
) -> DetectionIntegrands:
    dag, count = x.dag, len(x.refs)
    x = _rewrite_nodes(x, location, require_nonnegative.code, _rewrite_constraint)
    x = _rewrite_nodes(x, location, log1p.code, lambda z, at: _rewrite_log(z + 1.0, at))
    x = _rewrite_nodes(x, location, log_primitive.code, _rewrite_log)
    x = _rewrite_nodes(x, location, log1mexp.code, _rewrite_hazard)
    form = _collect_form(x, location)
    log_coefficients = _sum_entries(x, form.take(form.second == ONE), count)
    form = form.take((form.second != ONE) & (log_coefficients.values[form.row] != -np.inf))
    codes = dag.get_codes(form.second)
    is_detector = (form.first == ONE) & np.isin(codes, list(_KINDS))
    terms, codes = form.take(is_detector), codes[is_detector]
    is_poisson = codes == exp.code
    _require(bool(len(codes)) and np.isfinite(form.weight))
    _require(is_poisson | ((terms.factor == ONE) & (terms.weight > 0)))

    signs = np.where(is_poisson, -np.sign(terms.weight), 1.0)
    factors = np.unique(terms.factor, return_inverse=True)[1]
    keys = 2 * (terms.second * len(codes) + factors) + (signs > 0)
    _, first_entries, detectors = np.unique(keys, return_index=True, return_inverse=True)
    max_shared_count = config.max_detectors_per_term * np.bincount(terms.row).max()
    _require(len(first_entries) <= min(max_shared_count, config.max_detector_count))
    log_v = _build_log_of_product(signs[first_entries], Expr(dag, terms.factor[first_entries]))
    log_v = Expr(dag, (log_v + get_operand(Expr(dag, terms.second[first_entries]))).refs)
    counts = np.zeros((count, len(first_entries)))
    np.add.at(counts, (terms.row, detectors), np.abs(terms.weight))

    # The φ of a hazard leaves out log v, whose constant terms belong to the coefficient.
    hazards = terms.take(codes == log_icloglog.code)
    hazards = hazards._replace(second=dag.get_operands(hazards.second))
    remainder = _sum_entries(x, form.take(~is_detector), count) + _sum_entries(x, hazards, count)
    form = _collect_form(remainder, location)
    log_coefficients += _sum_entries(x, form.take(form.second == ONE), count)
    polynomials = _sum_entries(x, form.take(form.second != ONE), count)
    integrands: dict[tuple[int, bytes], int] = {}
    indices = np.array(
        [
            integrands.setdefault((ref, row.tobytes()), len(integrands))
            for ref, row in zip(polynomials.refs.tolist(), counts, strict=True)
        ]
    )
    rows = np.unique(indices, return_index=True)[1]
    return DetectionIntegrands(
        log_coefficients,
        indices,
        _extract_quadratics(polynomials[rows], location),
        _extract_detector_quadratics(log_v, location),
        np.array([_KINDS[code] for code in codes[first_entries].tolist()]),
        counts[rows],
    )


def expand_likelihoods(
    log_likelihoods: Expr, location: Location, config: IndividualEffectConfig
) -> DetectionIntegrands | None:
    """Return the vector `log_likelihoods` as integrands, or None if they have another form."""
    try:
        return _expand_likelihoods(log_likelihoods, location, config)
    except _UnsupportedFormError:
        return None


def build_operands(integrands: DetectionIntegrands, indices: Ints) -> list[Expr]:
    """Return the packed fields of `detection_grid.Integrands`, for the integrands `indices`.

    A row of counts becomes a baseline unless most of it agrees with one that has fewer entries.
    """
    is_used = np.asarray(integrands.counts[indices].any(axis=0))
    is_used[0] = True  # an operand cannot be empty
    counts = integrands.counts[indices][:, is_used]
    baselines, rows = counts[:0], np.zeros((len(counts), counts.shape[1]))
    selected = np.full(len(counts), -1)
    for m in np.argsort(integrands.quadratics.is_symbolic[indices].sum(axis=1), kind="stable"):
        if entry_count := np.count_nonzero(counts[m]):
            distances = np.count_nonzero(counts[m] != baselines, axis=1)
            if 2 * distances.min(initial=entry_count) > entry_count:
                baselines, distances = np.r_[baselines, counts[m, None]], np.append(distances, 0)
            selected[m] = distances.argmin()
            rows[m] = counts[m] - baselines[selected[m]]
    matrix = np.block(
        [
            [baselines, np.zeros((len(baselines), len(baselines)))],
            [rows, selected[:, None] == np.arange(len(baselines))],
        ]
    )
    row, columns = matrix.nonzero()
    starts = row.searchsorted(np.arange(len(matrix) + 1))
    refs = [integrands.detector_quadratics.refs[is_used], integrands.quadratics.refs[indices]]
    quadratics = Expr(integrands.quadratics.dag, np.concatenate(refs).ravel())
    constants = integrands.kinds[is_used], starts, columns, matrix[row, columns]
    return [x.pack_vector() for x in (quadratics, *map(quadratics.wrap_operand, constants))]
