"""The switched part of a spike-and-slab predictor: its indicators, slabs and design entries."""

import functools

import numpy as np

from jagslite.density.linear_predictor import LinearPredictor
from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import (
    LinearForm,
    build_single_ref_rows,
    collect_linear_form,
    gather_mask,
    multiply_refs,
    sum_by_row,
)
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import split_affine
from jagslite.ir.refs import ONE, ZERO, convert_refs_to_indices, encode_constants, factorize_keys
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library.matrix_products import find_matrix_products
from jagslite.library.products import split_products
from jagslite.mcmc.spike_slab_imputation import Cells


class NotSpikeSlabError(ModelError):
    """The model is valid, but is not such a regression."""


def is_indicator(factor: Factor) -> bool:
    name = factor.distribution.spec.name
    single = name == "dbin" and bool((factor.distribution.arguments[1].values == 1).all())
    return (name == "dbern" or single) and is_untruncated(factor)


def select_factors(factors: list[Factor], variables: Ints) -> list[Factor]:
    """Return `factors` restricted to the scalar nodes that are among `variables`."""
    parts = ((f, np.isin(f.x.refs, variables)) for f in factors if len(f.x.shape) == 1)
    return [
        factor.take(np.flatnonzero(is_selected))
        for factor, is_selected in parts
        if is_selected.any()
    ]


def build_rejection_error(factor: Factor, cause: str, node: int = 0) -> NotSpikeSlabError:
    """Return the error whose message is the name of the node followed by `cause`."""
    return NotSpikeSlabError(f"`{factor.format_label(node)}` {cause}", factor.relation.position)


def is_untruncated(factor: Factor) -> bool:
    return (
        factor.distribution.lower is None
        and factor.distribution.upper is None
        and factor.censoring_bounds is None
    )


def concatenate_variables(factors: list[Factor]) -> Ints:
    return np.concatenate([NO_NODES, *(factor.x.refs for factor in factors)])


def resolve_matrix_products(
    dag: ExpressionGraph, form: LinearForm, row_count: int, switched: Mask
) -> tuple[LinearForm | None, Floats | None]:
    """Return `form` without `multiply_row` nodes, or None if that is too large, and a matrix.

    If one product is the only switched term of every row, the matrix is its data, and the row of a
    switched entry is then a column of that matrix. Otherwise it is None, and products are expanded.
    """
    products = find_matrix_products(dag, np.where(form.first == ONE, form.second, ONE))
    if not products:
        return form, None
    is_other = np.ones(len(form.row), bool)
    is_other[np.concatenate([product.indices for product in products])] = False
    parts = [form.take(is_other)]
    for indices, matrix, rows, vector in products:
        outer = form.take(indices)
        inner = collect_linear_form(dag, build_single_ref_rows(vector), len(vector), switched)
        if inner is None:
            return None, None
        if (
            len(products) == 1
            and np.array_equal(outer.row, np.arange(row_count))
            and (outer.factor == ONE).all()
            and (outer.weight == 1).all()
            and (parts[0].second == ONE).all()
            and (inner.second != ONE).all()
        ):
            is_complete = np.array_equal(rows, np.arange(len(matrix)))
            return _concatenate_forms([parts[0], inner]), matrix if is_complete else matrix[rows]
        i, k = np.divmod(np.arange(len(rows) * len(inner.row)), max(len(inner.row), 1))
        weight = outer.weight[i] * matrix[rows[i], inner.row[k]] * inner.weight[k]
        factor = multiply_refs(dag, outer.factor[i], inner.factor[k])
        parts.append(LinearForm(outer.row[i], weight, factor, inner.first[k], inner.second[k]))
    return _concatenate_forms(parts), None


def _concatenate_forms(forms: list[LinearForm]) -> LinearForm:
    return LinearForm(*map(np.concatenate, zip(*forms, strict=True)))


def combine_matrix_columns(matrix: Floats, entries: LinearPredictor, slab_count: int) -> Floats:
    """Return the design, (slab, observation), for `entries` whose rows are columns of `matrix`."""
    is_identity = np.array_equal(entries.rows, entries.nodes) and (entries.weights == 1).all()
    if is_identity and len(entries.rows) == slab_count == matrix.shape[1]:
        return matrix.T
    from scipy import sparse

    shape = slab_count, matrix.shape[1]
    weights = sparse.csr_array((entries.weights, (entries.nodes, entries.rows)), shape)
    return np.asarray(weights @ matrix.T)


def split_multipliers(
    dag: ExpressionGraph, form: LinearForm, missing: Ints
) -> tuple[LinearForm, Ints | None]:
    """Remove from each entry's factor the part that depends on `missing`, and return that part."""
    if not len(missing):
        return form, None
    is_missing = dag.mark_descendants(missing)
    entries = np.flatnonzero(gather_mask(is_missing, form.factor))
    if not len(entries):
        return form, None
    weights, scalar, varying = split_products(Expr(dag, form.factor[entries]))
    parts = np.vstack([np.broadcast_to(scalar.refs, len(entries)), varying.T])
    is_multiplier = gather_mask(is_missing, parts)
    weight, factor, multipliers = (
        form.weight.copy(),
        form.factor.copy(),
        np.full(len(form.row), ONE),
    )
    weight[entries] *= weights
    multiply = functools.partial(multiply_refs, dag)
    factor[entries] = functools.reduce(multiply, np.where(is_multiplier, ONE, parts))
    multipliers[entries] = functools.reduce(multiply, np.where(is_multiplier, parts, ONE))
    return form._replace(weight=weight, factor=factor), multipliers


def match_effects(
    joint: Joint, binary: list[Factor], form: LinearForm, response: Factor, max_group_size: int
) -> tuple[Ints, Ints, Ints, Floats]:
    """Return the slabs' indicators and the slabs, and each entry's slab index and multiple of it.

    However a term is spelled, it must come to 0 at g = 0, and to a multiple of θ at g = 1.
    """
    dag, candidates = joint.dag, np.sort(concatenate_variables(binary))
    terms, term_indices = _find_distinct_terms(dag, form)
    dependencies = dag.find_unique_dependencies(candidates, terms)
    if (dependencies < 0).any() or not len(terms):
        raise build_rejection_error(
            response, "has a term in its predictor that depends on several indicators"
        )

    def reject_if_any(is_invalid: Mask, cause: str) -> None:
        if is_invalid.any():
            raise build_rejection_error(
                select_factors(binary, candidates[dependencies[is_invalid][:1]])[0], cause
            )

    off, on = (dag.substitute(terms, candidates, g) for g in (ZERO, ONE))
    is_used = (off != ZERO) | (on != ZERO)  # unlike ifelse(g, 0, 0)
    is_used |= not is_used.any()
    dependencies = dependencies[is_used]
    scale, slab, shift = split_affine(Expr(dag, on[is_used]))
    reject_if_any(
        (off[is_used] != ZERO) | (shift != 0) | ~np.isin(slab.refs, dag.variables),
        "must multiply one unknown coefficient, and otherwise only data",
    )
    keys, column = factorize_keys(dependencies * len(dag) + slab.refs)
    owners, slabs = np.divmod(keys, len(dag))
    limit = "one coefficient" if max_group_size == 1 else f"{max_group_size} coefficients"
    reject_if_any(np.bincount(owners)[dependencies] > max_group_size, f"switches more than {limit}")
    reject_if_any(
        np.bincount(slabs)[slab.refs] > 1, "shares its coefficient with another indicator"
    )
    columns, scales = np.zeros(len(terms), np.int64), np.zeros(len(terms))
    columns[is_used], scales[is_used] = column, scale
    return candidates[owners], slabs, columns[term_indices], scales[term_indices]


def _find_distinct_terms(dag: ExpressionGraph, form: LinearForm) -> tuple[Ints, Ints]:
    """Return the distinct products factor · second of `form`, and each entry's index among them."""
    factors = np.full(len(dag), ZERO)
    factors[form.second] = form.factor
    if (factors[form.second] == form.factor).all():  # no sort is needed
        is_term = factors != ZERO
        nodes, indices = np.flatnonzero(is_term), (is_term.cumsum() - 1)[form.second]
        return multiply_refs(dag, factors[nodes], nodes), indices
    size = len(dag) + 1
    keys, indices = factorize_keys(
        form.second * size + convert_refs_to_indices(form.factor, size - 1)
    )
    nodes, factors = np.divmod(keys, size)
    return multiply_refs(dag, np.where(factors == size - 1, ONE, factors), nodes), indices


def collect_entries(
    dag: ExpressionGraph,
    form: LinearForm,
    multipliers: Ints | None,
    column: Ints,
    scale: Floats,
    row_count: int,
) -> tuple[LinearPredictor, Cells]:
    """Return the entries that are numbers, with slab indices as their nodes, and the others."""
    entries = LinearPredictor(form.row, form.weight * scale, column, np.zeros(row_count))
    if multipliers is None:
        return entries, Cells(NO_NODES, NO_NODES, Expr(dag, NO_NODES))
    is_cell = multipliers != ONE
    rows, weights, columns, _ = entries.take(is_cell)
    keys, indices = factorize_keys(columns * row_count + rows)
    values = sum_by_row(dag, indices, encode_constants(weights), multipliers[is_cell], len(keys))
    return entries.take(~is_cell), Cells(keys % row_count, keys // row_count, values)
