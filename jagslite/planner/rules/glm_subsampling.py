"""The rule that gives a generalised linear model with many rows to `mcmc.subsampling`."""

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.jit import blas
from jagslite.jit.pointers import Ints, Mask
from jagslite.mcmc.control_variate import THIRD_DERIVATIVE_BOUNDS, GlmRows, build_subsampling_kernel
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_CHUNK_ROW_COUNT = 1 << 12  # rows that are expanded at a time, to stay in the cache
_NO_TERMS = np.zeros(0, bool)
NOT_NORMAL = Rejection("the posterior has no mode near which it is close to normal")


@define_rule("subsampling", Phase.ASSIGN)
def assign_subsampling(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    """Take all the variables, if they are the coefficients of a nearly normal regression."""
    terms, variables = state.terms, state.unassigned_variables
    min_row_count = max(
        config.min_subsampled_row_count,
        config.min_rows_per_squared_coefficient * len(variables) ** 2,
    )
    is_row, summed_row_count = _find_row_sum(terms)
    if len(terms) < min_row_count and not summed_row_count:
        return Rejection(f"with these unknown nodes it needs {min_row_count:,} distinct rows")
    not_regression = Rejection("the model is not just a logit, probit or log regression")
    if state.assignments:
        return Rejection("an earlier rule has assigned some of the unknown nodes")
    if len(state.select_scalars(is_integer=False)) < len(variables):
        return not_regression
    if not summed_row_count:
        codes = terms.codes
        is_row = codes == max(THIRD_DERIVATIVE_BOUNDS, key=lambda k: np.count_nonzero(codes == k))
    row_count = summed_row_count or int(is_row.sum())
    other_terms = terms.take(~is_row)
    min_fraction = config.min_subsampled_term_fraction
    if row_count < max(min_row_count, min_fraction * (row_count + len(other_terms))):
        return not_regression
    extract_rows = _extract_summed_rows if summed_row_count else _extract_rows
    if (rows := extract_rows(terms.take(is_row), variables)) is None:
        return not_regression
    if (kernel := build_subsampling_kernel(rows, other_terms, variables)) is None:
        return NOT_NORMAL
    reason = "they are the coefficients of many rows, most of which an exact test can skip"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.SUBSAMPLING, variables, reason), kernel
    )


def _find_row_sum(terms: Terms) -> tuple[Mask, int]:
    """Return a mask of the one term that sums many rows, and their number; 0 if there is none."""
    if not terms.dag.retained_arrays:
        return _NO_TERMS, 0
    from jagslite.library.design_matrices import find_row_sum, sum_rows  # only large models have it

    if (is_sum := terms.codes == sum_rows.code).sum() != 1:
        return _NO_TERMS, 0
    return is_sum, len(find_row_sum(Expr(terms.dag, terms.right[is_sum]))[0].weights)


def _extract_rows(terms: Terms, variables: Ints) -> GlmRows | None:
    """Return the design, or None unless the operand of each term is linear in `variables`."""
    dag = terms.dag
    function = op.OPERATIONS[dag.code[terms.right[0]]]
    rows = GlmRows.allocate(function, len(terms), len(variables))
    rows.weight[:] = terms.weight
    for start in range(0, len(terms), _CHUNK_ROW_COUNT):
        chunk = slice(start, start + _CHUNK_ROW_COUNT)
        predictor = expand_linear_predictor(dag, dag.get_operands(terms.right[chunk]))
        if predictor is None or (matrix := predictor.build_design_matrix(variables)) is None:
            return None
        rows.offset[chunk], rows.design[chunk] = predictor.offsets, matrix
    return rows


def _extract_summed_rows(term: Terms, variables: Ints) -> GlmRows | None:
    """Return the design of one `sum_rows` term, or None unless it is linear in `variables`."""
    from jagslite.library.design_matrices import find_row_sum, iterate_chunks

    row_sum, coefficients = find_row_sum(Expr(term.dag, term.right))
    predictor = expand_linear_predictor(term.dag, coefficients)
    if predictor is None or (jacobian := predictor.build_design_matrix(variables)) is None:
        return None
    rows = GlmRows.allocate(row_sum.function, len(row_sum.weights), len(variables))
    with blas.limit_to_one_thread():
        for chunk, matrix in iterate_chunks([block.values for block in row_sum.blocks]):
            matrix *= row_sum.signs[chunk, None]
            rows.offset[chunk], rows.design[chunk] = matrix @ predictor.offsets, matrix @ jacobian
            rows.weight[chunk] = term.weight * row_sum.weights[chunk]
    return rows
