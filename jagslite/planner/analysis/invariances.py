"""Transformations of many variables that leave most linear predictors unchanged.

Write a predictor as η = Σₖ wₖ·uₖ·vₖ, where w is a number and each of u and v is a variable or 1. A
column holds at most one of these products from each predictor, such as a score times its loading, a
random effect times 1, or a coefficient times 1. For any t, η is unchanged by

    a scaling of column k:       uₖ′ = uₖ·eᵗ,              vₖ′ = vₖ·e⁻ᵗ;
    a shear of columns k and m:  uₖ′ = uₖ + t·(wₘ/wₖ)·uₘ,   vₘ′ = vₘ − t·vₖ.

So the data say little about t, while they fix each variable given the others. The commonest shear
adds t to every random effect and subtracts it from the intercept.

The search for columns is a heuristic. Any result is a valid move, and `find_invariant_predictors`
then tests which predictors it leaves unchanged.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.density.latent_nodes import SYMMETRIC_FAMILIES
from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.graph.joint import Joint
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import ONE, are_nodes, convert_refs_to_indices, find_unique
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.config.symmetries import SymmetryConfig

_RELATIVE_TOLERANCE = 1e-11  # of a change in a predictor that counts as rounding
_SCREENED_PREDICTOR_COUNT = 2000
_TEST_STEP = 0.7  # the t at which invariance is tested
_PROBE_VALUES = 0.25, 0.5  # of a scale, at which the power that gives its precision is measured


class ProductTable(NamedTuple):
    """Entry k adds weight · u · v to predictor `row`. Each of u and v is a variable or ONE."""

    row: Ints
    weight: Floats
    u: Ints
    v: Ints

    def take(self, index: Mask | Ints) -> "ProductTable":
        return ProductTable(self.row[index], self.weight[index], self.u[index], self.v[index])

    def transpose(self) -> "ProductTable":
        return self._replace(u=self.v, v=self.u)


class Predictors(NamedTuple):
    nodes: Ints
    products: ProductTable


class Scaling(NamedTuple):
    """x′ = x · exp(exponent · t)."""

    variables: Ints
    exponents: Floats


class Shear(NamedTuple):
    """x′ = x + t · coefficient · source, where each source is ONE or a variable that stays."""

    variables: Ints
    coefficients: Floats
    sources: Ints


class Reflection(NamedTuple):
    """x′ = −x."""

    variables: Ints


Move = Scaling | Shear | Reflection


def find_predictors(joint: Joint, config: SymmetryConfig) -> Predictors:
    """Return the predictors, or none if a sample of many shows neither scores nor a shift."""
    dag, nodes = joint.dag, _find_predictor_nodes(joint)
    if (stride := len(nodes) // _SCREENED_PREDICTOR_COUNT) > 1:
        sample, labels = _expand_predictors(dag, nodes[::stride]), _label_by_prior(joint)
        bilinear, linear = _find_columns(sample.products, labels, config.max_column_count)

        def may_be_invariant(pair: tuple[ProductTable, ProductTable]) -> bool:
            if not (shear := _build_shear(*pair, len(sample.nodes))):
                return False
            is_read, is_unchanged = find_invariant_predictors(dag, sample, shear)
            return bool(2 * is_unchanged.sum() > config.min_invariant_fraction * is_read.sum())

        if not bilinear and not any(
            map(may_be_invariant, _iterate_column_pairs([], linear, labels))
        ):
            nodes = NO_NODES
    return _expand_predictors(dag, nodes)


def _is_coefficient(column: ProductTable) -> bool:
    return bool((column.u == column.u[0]).all())


def _find_predictor_nodes(joint: Joint) -> Ints:
    """Return the outermost sums of products that are parameters of responses.

    A response is observed, or discrete, or a continuous node with a regression of its own.
    """
    dag = joint.dag
    factors = joint.observed + joint.censored
    factors += [factor for factor in joint.latent if factor.distribution.spec.discrete]
    parents = [parent.refs.ravel() for factor in factors for parent in factor.get_parents()]
    roots = np.concatenate([NO_NODES, *parents, *_iterate_regression_means(joint)])
    roots = roots[are_nodes(roots)]
    is_polynomial = ~dag.mark_descendants(np.flatnonzero(dag.code[: len(dag)] > op.SUM))
    users = np.flatnonzero(dag.mark_ancestors(roots) & ~is_polynomial)
    refs = np.concatenate([roots, dag.list_operands(users)[1]])
    refs = refs[are_nodes(refs)]
    return find_unique(refs[is_polynomial[refs]])


def _iterate_regression_means(joint: Joint) -> Iterator[Ints]:
    """Yield the means of latent arrays, if most are distinct and none reads its own array."""
    for factor in joint.latent:
        if factor.distribution.spec.name in SYMMETRIC_FAMILIES and factor.x.refs.ndim == 1:
            means = find_unique(factor.distribution.parameters[0].refs)
            is_regression = 2 * len(means) > max(len(factor), 2)
            if (
                is_regression
                and not gather_mask(joint.dag.mark_descendants(factor.x.refs), means).any()
            ):
                yield means


def _expand_predictors(dag: ExpressionGraph, nodes: Ints) -> Predictors:
    """Return those `nodes` that are polynomials of degree at most 2, without their constants."""
    design = expand_linear_predictor(dag, nodes)
    if design is None:
        return Predictors(NO_NODES, ProductTable(NO_NODES, np.zeros(0), NO_NODES, NO_NODES))
    is_product = (dag.code[design.nodes] == op.SUM) & (dag.count_operands(design.nodes) == 2)
    u, v = design.nodes.copy(), np.full(len(design.nodes), ONE)
    u[is_product], v[is_product] = dag.get_operands(u[is_product], np.array([[0], [1]]))
    is_valid = (dag.get_codes(u) == op.VARIABLE) & ((v == ONE) | (dag.get_codes(v) == op.VARIABLE))
    is_kept = np.bincount(design.rows[~is_valid], minlength=len(nodes)) == 0
    products = ProductTable((is_kept.cumsum() - 1)[design.rows], design.weights, u, v)
    return Predictors(nodes[is_kept], products.take(is_kept[design.rows] & (design.weights != 0)))


def iterate_candidates(
    joint: Joint, predictors: Predictors, is_movable: Mask, config: SymmetryConfig
) -> Iterator[Move]:
    """Yield moves that may leave predictors unchanged. A scaling omits immovable variables."""
    dag, labels, row_count = joint.dag, _label_by_prior(joint), len(predictors.nodes)
    bilinear, linear = _find_columns(predictors.products, labels, config.max_column_count)
    for column in bilinear:
        variables, exponents = _build_scaling(joint, column)
        variables, exponents = variables[is_movable[variables]], exponents[is_movable[variables]]
        yield Scaling(variables, exponents)
        is_symmetric = np.append(dag.low[: len(dag)] == -dag.high[: len(dag)], True)
        if gather_mask(is_symmetric, np.concatenate([column.u, column.v])).all():
            yield Reflection(variables[is_symmetric[variables] & (exponents % 2 == 1)])
    for column, other in _iterate_column_pairs(bilinear, linear, labels):
        if shear := _build_shear(column, other, row_count):
            yield shear


def find_effect_scales(joint: Joint, max_count: int) -> Ints:
    """Return the variables that set the precisions of the most effects, and of at least two."""
    arrays = [NO_NODES]
    for factor in joint.latent:
        if factor.distribution.spec.name in SYMMETRIC_FAMILIES and factor.x.refs.ndim == 1:
            arrays.append(np.broadcast_to(factor.distribution.parameters[1].refs, factor.x.shape))
    scales, powers = find_scale_powers(joint.dag, np.concatenate(arrays))
    scales, counts = np.unique(scales[powers != 0], return_counts=True)
    return scales[
        np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts > 1))]
    ]


def _iterate_column_pairs(
    bilinear: list[ProductTable], linear: list[ProductTable], labels: Ints
) -> Iterator[tuple[ProductTable, ProductTable]]:
    """Yield columns k and m for which uₖ and vₘ hold variables."""
    coefficients = [column for column in linear if _is_coefficient(column)]
    effects = [column for column in linear if not _is_coefficient(column)]
    pairs = [*itertools.product(effects, coefficients)]
    if not any((column.weight == column.weight[0]).all() for column in coefficients):
        pairs += itertools.combinations(effects, 2)  # no intercept links them
    for column in bilinear:
        # In a·θ − a·b, the common factor a does not affect a shift of θ and b.
        column = column.take(are_nodes(column.u))
        summands = column._replace(v=np.full(len(column.v), ONE))
        pairs += itertools.combinations(_split_by_label(summands, labels[column.u], 2), 2)
    pairs += itertools.product([*bilinear, *(column.transpose() for column in bilinear)], linear)
    yield from itertools.permutations(bilinear, 2)
    yield from ((column, other.transpose()) for column, other in pairs)


def _find_columns(
    products: ProductTable, prior_labels: Ints, max_count: int
) -> tuple[list[ProductTable], list[ProductTable]]:
    """Return the bilinear columns, whose u has more variables than v, and the linear ones."""
    bilinear, linear, entries = [], [], products.take(products.v == ONE)
    for column in _split_bilinear(products.take(products.v != ONE), max_count):
        # A loading or a score that is fixed leaves a linear entry.
        is_u, is_v = np.isin(entries.u, column.u), np.isin(entries.u, column.v)
        parts = column, entries.take(is_u), entries.take(is_v).transpose()
        bilinear.append(ProductTable._make(map(np.concatenate, zip(*parts, strict=True))))
        entries = entries.take(~is_u & ~is_v)
    for column in _split_by_label(entries, prior_labels[entries.u], max_count):
        is_vector = np.bincount(column.row).max() > 1  # of coefficients
        linear += _split_by_label(column, column.u, max_count) if is_vector else [column]
    return bilinear, sorted(linear, key=lambda column: -len(column.row))[:max_count]


def _split_by_label(products: ProductTable, labels: Ints, max_count: int) -> list[ProductTable]:
    """Return the entries of each of the `max_count` commonest `labels`."""
    counts = np.bincount(labels)
    commonest = np.argsort(-counts, kind="stable")[: min(max_count, np.count_nonzero(counts))]
    return [products.take(np.flatnonzero(labels == label)) for label in commonest]


def _split_bilinear(products: ProductTable, max_count: int) -> Iterator[ProductTable]:
    """Yield the connected components of the graph of products, if their variables form 2 sides."""
    if not len(products.row):
        return
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    # In the double cover, x is linked to the copies of its partners, so each side is a component.
    size, u, v = int(max(products.u.max(), products.v.max())) + 1, products.u, products.v
    edges = np.concatenate([u, v]), np.concatenate([v, u]) + size
    graph = sparse.coo_array((np.ones(2 * len(u), bool), edges), (2 * size, 2 * size))
    sides = connected_components(graph, directed=False)[1][:size].astype(np.int64)
    ranks = np.bincount(sides)[sides] * 2 * size + sides
    is_swapped = ranks[u] < ranks[v]
    products = products._replace(u=np.where(is_swapped, v, u), v=np.where(is_swapped, u, v))
    products = products.take(sides[u] != sides[v])
    yield from _split_by_label(products, sides[products.u], max_count)


def _label_by_prior(joint: Joint) -> Ints:
    """Return a label for each variable, shared within a relation by those with one precision."""
    labels, label_count = np.zeros(len(joint.dag), np.int64), 1
    for factor in joint.latent:
        refs, is_symbolic = factor.x.refs, factor.x.is_symbolic
        keys = np.zeros(refs.shape, np.int64) + np.arange(refs[0].size).reshape(refs.shape[1:])
        if factor.distribution.spec.name in SYMMETRIC_FAMILIES and refs.ndim == 1:
            precisions = factor.distribution.parameters[1].refs.ravel()
            keys += convert_refs_to_indices(precisions, len(joint.dag))
        distinct, indices = np.unique(keys[is_symbolic], return_inverse=True)
        labels[refs[is_symbolic]] = label_count + indices
        label_count += len(distinct)
    return labels


def _build_scaling(joint: Joint, column: ProductTable) -> Scaling:
    """Return the scaling of a bilinear `column`, with the parameters of its variables' priors.

    Each of those gets the exponent that would keep its children's standardised values fixed, or the
    mean of these exponents if its children differ.
    """
    dag, exponents = joint.dag, np.zeros(len(joint.dag) + 1)
    exponents[column.u[are_nodes(column.u)]], exponents[column.v[are_nodes(column.v)]] = 1, -1
    parents, required = [NO_NODES], [np.zeros(0)]
    for factor in joint.latent:
        if factor.distribution.spec.name not in SYMMETRIC_FAMILIES or factor.x.refs.ndim > 1:
            continue
        x, mean, precision = (
            np.broadcast_to(each.refs.ravel(), factor.x.shape)
            for each in (factor.x, *factor.distribution.parameters[:2])
        )
        targets = exponents[convert_refs_to_indices(x, len(dag))]
        locations, location_exponents = _list_mean_parents(dag, mean, targets, exponents)
        scales, powers = find_scale_powers(dag, precision)
        parents += locations, scales[powers != 0]
        required += location_exponents, -2 * targets[powers != 0] / powers[powers != 0]
    indices, size = np.concatenate(parents), len(exponents)
    totals = np.bincount(indices, np.concatenate(required), size)
    means = totals / np.maximum(np.bincount(indices, minlength=size), 1)
    exponents = np.where(exponents != 0, exponents, means)
    return Scaling(np.flatnonzero(exponents), exponents[exponents != 0])


def _list_mean_parents(
    dag: ExpressionGraph, means: Ints, targets: Floats, exponents: Floats
) -> tuple[Ints, Floats]:
    """Return the variables in `means`, and the exponents that would give each mean its target."""
    distinct, first = np.unique(means, return_index=True)
    nodes, (row, _, u, v) = _expand_predictors(dag, distinct[are_nodes(distinct)])
    row_targets = np.tile(targets[first[distinct.searchsorted(nodes)]][row], 2)
    parents, partners = np.concatenate([u, v]), np.concatenate([v, u])
    required = row_targets - exponents[convert_refs_to_indices(partners, len(exponents) - 1)]
    # A variable with many partners is their coefficient, and not the other way round.
    use_counts = np.bincount(convert_refs_to_indices(parents, len(dag)), minlength=len(dag) + 1)
    use_counts[len(dag)] = 0
    own, other = (use_counts[convert_refs_to_indices(x, len(dag))] for x in (parents, partners))
    return parents[own > other], required[own > other]


def find_scale_powers(dag: ExpressionGraph, precisions: Ints) -> tuple[Ints, Floats]:
    """Return s and p such that each precision is about c·sᵖ for one variable s. Otherwise p = 0."""
    distinct, indices = np.unique(precisions, return_inverse=True)
    positive = dag.variables[(dag.low[dag.variables] == 0) & (dag.is_integer[dag.variables] == 0)]
    dependencies = dag.find_unique_dependencies(positive, distinct)
    scales, powers = np.zeros(len(distinct), np.int64), np.zeros(len(distinct))
    if (has_scale := dependencies >= 0).any():
        scales[has_scale] = positive[dependencies[has_scale]]
        x, variables = Expr(dag, distinct[has_scale]), Expr(dag, dag.variables)
        low, high = (evaluate(x, variables, value) for value in _PROBE_VALUES)
        powers[has_scale] = np.nan_to_num(np.rint(np.log2(high / low)), posinf=0, neginf=0)
    return scales[indices], powers[indices]


def _build_shear(column: ProductTable, other: ProductTable, row_count: int) -> Shear | None:
    """Return the shear that adds to u of `column` and subtracts from v of `other`."""
    entries = np.full(row_count, -1)
    entries[other.row] = np.arange(len(other.row))
    column = column.take(entries[column.row] >= 0)
    other = other.take(entries[column.row])
    # The last assignment to an element prevails, so fixed loadings come first.
    order = np.argsort(are_nodes(column.v), kind="stable")
    column, other = column.take(order), other.take(order)
    variables = np.concatenate([column.u, other.v])[::-1]
    coefficients = np.concatenate([other.weight / column.weight, -np.ones(len(order))])[::-1]
    sources = np.concatenate([other.u, column.v])[::-1]
    variables, last = np.unique(variables, return_index=True)
    variables, last = variables[are_nodes(variables)], last[are_nodes(variables)]
    if not len(variables) or np.isin(sources[last], variables).any():
        return None
    return Shear(variables, coefficients[last], sources[last])


def find_invariant_predictors(
    dag: ExpressionGraph, predictors: Predictors, move: Move
) -> tuple[Mask, Mask]:
    """Return which predictors read a variable of `move`, and which of those keep their value.

    Two polynomials that agree at a random point are equal (Schwartz 1980).
    """
    size, (row, weight, u, v) = len(dag), predictors.products
    before = np.append(np.random.default_rng(0).uniform(1, 2, size), 1.0)
    after = before.copy()
    if isinstance(move, Scaling):
        after[move.variables] *= np.exp(_TEST_STEP * move.exponents)
    elif isinstance(move, Reflection):
        after[move.variables] *= -1
    else:
        sources = before[convert_refs_to_indices(move.sources, size)]
        after[move.variables] += _TEST_STEP * move.coefficients * sources
    is_moved = dag.build_mask(move.variables)
    entries = np.flatnonzero(gather_mask(is_moved, u) | gather_mask(is_moved, v))
    u, v = (convert_refs_to_indices(refs[entries], size) for refs in (u, v))
    old, new = (weight[entries] * values[u] * values[v] for values in (before, after))
    changes, magnitudes = (
        np.bincount(row[entries], values, len(predictors.nodes))
        for values in (new - old, np.abs(new) + np.abs(old))
    )
    return magnitudes > 0, np.abs(changes) < _RELATIVE_TOLERANCE * magnitudes
