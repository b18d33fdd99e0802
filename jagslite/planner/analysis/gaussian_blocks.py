"""Variables that are jointly normal given all the others.

If the terms in θ are Σₜ Wₜ (aₜ·θ + cₜ)(bₜ·θ + dₜ), they equal −θᵀQθ/2 + hᵀθ + constant with
    Q = −Σₜ Wₜ (aₜbₜᵀ + bₜaₜᵀ),    h = Σₜ Wₜ (dₜaₜ + cₜbₜ),
so θ ~ N(Q⁻¹h, Q⁻¹), which a sparse Cholesky factorisation draws (Rue 2001). Integrating out the
d elements of θ leaves the terms at θ = Q⁻¹h, plus (d·log 2π − log det Q)/2.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from jagslite.density.collinearity import Shear, find_shear
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, multiply_refs
from jagslite.ir.expr import Expr, concatenate, primitive, unpack_vector
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import log_primitive, square
from jagslite.ir.refs import ONE, find_unique, gather_node_values
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints
from jagslite.numerics import sparse_cholesky
from jagslite.planner.analysis.index_expansion import expand_random_indices
from jagslite.planner.analysis.quadratic import Monomials, expand_monomials, match_quadratic
from jagslite.planner.analysis.unrolled_cholesky import UnrolledFactor, compute_heights
from jagslite.planner.config import PlannerConfig
from jagslite.planner.state import PlannerState

_NEGLIGIBLE_COST = 1_000_000  # operations, up to which any fill is accepted
_MIN_PIVOT = 1e-9  # below which a factorisation of Q would keep too few digits
# A draw is unrolled into the graph if its levels are long enough for vector instructions, its
# columns are too short for a loop, and the graph stays small.
_MIN_VARIABLES_PER_LEVEL, _MAX_LEVEL_COUNT = 10, 8
_MAX_UNROLLED_OPERATIONS_PER_VARIABLE, _MAX_UNROLLED_SIZE = 12, 2000
# An integral is unrolled if the loops of `solve` would cost more than their arithmetic.
_MAX_UNROLLED_INTEGRAL_OPERATIONS, _MAX_INTEGRAL_LEVEL_COUNT = 60, 4


@dataclass(frozen=True)
class GaussianBlock:
    """If the design is nearly collinear, Q and h are those of sheared coordinates u, not of θ."""

    variables: Ints  # θ, in the order of elimination
    entries: Expr  # of Q, numbered as in `pattern`, and then of h
    pattern: sparse_cholesky.CholeskyPattern
    cost: int  # operations to form and factorise Q
    shear: Shear | None = None
    unrolled_factor: UnrolledFactor | None = None  # that `integrate` and `build_draw` share

    @functools.cached_property
    def solution(self) -> Expr:
        """The packed result of `sparse_cholesky.solve`."""
        pattern, entries = self.pattern, self.entries
        precision = entries[: pattern.entry_count].pack_vector()
        shift = entries[pattern.entry_count :].pack_vector()
        return sparse_cholesky.solve.call_packed(
            pattern.address, precision, shift, width=pattern.solution_size
        )

    def unroll_if_small(self) -> "GaussianBlock":
        """Return a block whose integral runs in SIMD lanes, if its factor has few operations."""
        if self.pattern.operation_count > _MAX_UNROLLED_INTEGRAL_OPERATIONS or (
            (heights := compute_heights(self.pattern, _MAX_INTEGRAL_LEVEL_COUNT)) is None
        ):
            return self
        return replace(self, unrolled_factor=UnrolledFactor(self.pattern, self.entries, heights))

    def build_draw(self) -> Expr:
        """Return a draw of θ from its full conditional distribution."""
        u = self._build_coordinate_draw()
        if self.shear is None:
            return u
        order = np.argsort(self.variables)
        indices = order[np.searchsorted(self.variables, self.shear.variables, sorter=order)]
        theta = u.refs.copy()
        theta[indices] = self.shear.apply(u[indices]).refs
        return Expr(u.dag, theta)

    def _build_coordinate_draw(self) -> Expr:
        pattern, size = self.pattern, self.pattern.size
        if self.unrolled_factor:
            return self.unrolled_factor.build_draw()
        if (
            size <= _MAX_UNROLLED_SIZE
            and pattern.operation_count <= _MAX_UNROLLED_OPERATIONS_PER_VARIABLE * size
            and (level_count := min(size // _MIN_VARIABLES_PER_LEVEL, _MAX_LEVEL_COUNT))
            and (heights := compute_heights(pattern, level_count)) is not None
        ):
            return UnrolledFactor(pattern, self.entries, heights).build_draw()
        stream_id = self.entries.dag.allocate_stream_ids(1)[0]
        return sparse_cholesky.draw_normal(stream_id, pattern.address, self.solution, shape=(size,))

    def integrate(self, terms: Terms) -> Terms:
        """Return the log of the integral of exp(`terms`) over θ."""
        size = len(self.variables)
        if factor := self.unrolled_factor:
            log_determinant = -log_primitive(factor.inverse_pivots).sum().reshape(1)
            solution = _stop_gradient(concatenate([factor.build_mean(), log_determinant]))
        else:
            solution = unpack_vector(self.solution, size + 1)
        mean, log_determinant = solution[:size], solution[size:]
        at_mean = _apply_shear(terms, self.shear).substitute(self.variables, mean.refs)
        log_volume = Terms.from_expressions(terms.dag, [-0.5 * log_determinant])
        return at_mean + replace(log_volume, offset=0.5 * size * math.log(2 * math.pi))


@primitive(op.NO_GRADIENT)
def _stop_gradient(x: float) -> float:
    """Return `x`, as opaque as a result of `solve`, so that no later rule depends on unrolling."""
    return x


def _apply_shear(terms: Terms, shear: Shear | None) -> Terms:
    """Return `terms` at θ = Tu, with the variables of θ now standing for u."""
    if shear is None:
        return terms
    u = terms.dag.add_variables(len(shear.variables))
    terms = terms.substitute(shear.variables, shear.apply(Expr(terms.dag, u)).refs)
    return terms.substitute(u, shear.variables)


def find_unassigned_blocks(state: PlannerState, config: PlannerConfig) -> list[GaussianBlock]:
    return find_gaussian_blocks(state, state.select_scalars(is_integer=False), config)


def find_gaussian_blocks(
    state: PlannerState, variables: Ints, config: PlannerConfig
) -> list[GaussianBlock]:
    """Return blocks among the continuous scalar `variables`, largest first.

    Blocks overlap where crossed effects share an intercept.
    """
    dag = state.dag
    variables = variables[np.isinf(dag.low[variables]) & np.isinf(dag.high[variables])]
    if not len(variables):
        return []
    terms = expand_random_indices(state.terms.select_dependent(variables), variables)
    nodes = find_nonzero(dag.mark_ancestors(terms.refs))
    codes = dag.code[nodes]
    is_nonlinear = dag.mark_ancestors(nodes[(codes > op.SUM) & (codes != square.code)])
    variables = variables[~is_nonlinear[variables]]
    if not len(variables):
        return []
    quadratic = match_quadratic(terms, variables)
    joint_monomials = quadratic and expand_monomials(dag, quadratic)
    if joint_monomials and (block := _build_block(terms, variables, joint_monomials, config)):
        return [block]

    arrays = sorted(state.latent.split_by_relation(variables), key=len, reverse=True)
    arrays = arrays[: config.max_gaussian_relation_count]
    if quadratic:  # jointly normal, but with too much fill: a block for each crossed factor
        shared = [array for array in arrays if len(array) <= config.max_shared_relation_size]
        factors = arrays[: len(arrays) - len(shared)]
        subsets = [np.concatenate([array, *shared]) for array in factors]
    else:
        subsets = _partition_jointly_normal(terms, arrays)
    blocks = []
    for subset in map(np.sort, subsets):
        monomials = joint_monomials
        if not monomials and (quadratic := match_quadratic(terms, subset)):
            monomials = expand_monomials(dag, quadratic)
        if monomials and (block := _build_block(terms, subset, monomials, config)):
            blocks.append(block)
    return sorted(blocks, key=lambda block: -len(block.variables))


def _partition_jointly_normal(terms: Terms, arrays: list[Ints]) -> list[Ints]:
    """Merge `arrays` greedily. Those that multiply each other, as in a factor model, do not."""
    subsets: list[Ints] = []
    for array in arrays:
        if not match_quadratic(terms, array):
            continue
        for index, subset in enumerate(subsets):
            if match_quadratic(terms, union := np.concatenate([subset, array])):
                subsets[index] = union
                break
        else:
            subsets.append(array)
    return subsets


def _build_block(
    terms: Terms, variables: Ints, monomials: Monomials, config: PlannerConfig
) -> GaussianBlock | None:
    """Return the block of `variables`, given the `monomials` of `terms`."""
    block = _assemble_block(terms.dag, variables, monomials, config)
    if block is None or (shear := find_shear(terms, variables, _MIN_PIVOT)) is None:
        return block
    quadratic = match_quadratic(_apply_shear(terms, shear), variables)
    sheared_monomials = quadratic and expand_monomials(terms.dag, quadratic)
    block = sheared_monomials and _assemble_block(terms.dag, variables, sheared_monomials, config)
    return block and replace(block, shear=shear)


def _assemble_block(
    dag: ExpressionGraph, variables: Ints, monomials: Monomials, config: PlannerConfig
) -> GaussianBlock | None:
    """Return None if the factor of Q would have too much fill."""
    max_operations = config.max_fill_ratio * monomials.product_count + _NEGLIGIBLE_COST
    if (system := assemble_system(dag, variables, monomials, max_operations)) is None:
        return None
    pattern, entries = system
    assembly_cost = int(dag.count_operands(entries.refs[entries.is_symbolic]).sum()) // 2
    cost = pattern.operation_count + assembly_cost + monomials.linear_entry_count
    return GaussianBlock(variables[pattern.order], entries, pattern, cost)


def assemble_system(
    dag: ExpressionGraph, variables: Ints, monomials: Monomials, max_operations: float
) -> tuple[sparse_cholesky.CholeskyPattern, Expr] | None:
    """Return the pattern and the entries of Q and h, or None if it exceeds `max_operations`.

    A variable of `monomials` that is not in `variables` becomes part of a coefficient.
    """
    size = len(variables)
    # Monomial k multiplies variables i[k] and j[k]. The index `size` stands for any other factor.
    indices = np.full(len(dag), size)
    indices[variables] = np.arange(size)
    form = monomials.form
    i, j = gather_node_values(indices, form.first, size), indices[form.second]
    used = np.flatnonzero(np.minimum(i, j) < size)
    form, i, j = form.take(used), i[used], j[used]

    rows, columns = np.divmod(find_unique((i * size + j)[np.maximum(i, j) < size]), size)
    pattern = sparse_cholesky.analyze_pattern(size, rows, columns, max_operations)
    if pattern is None:
        return None
    dag.retained_arrays.append(pattern.layout)

    # The entries of Q are numbered as in the pattern, and those of h follow them.
    rank = np.append(np.argsort(pattern.order), size)
    row, column = np.maximum(rank[i], rank[j]), np.minimum(rank[i], rank[j])
    is_linear = row == size
    entry = pattern.entry_count + column
    entry[~is_linear] = pattern.find_entries(row[~is_linear], column[~is_linear])
    weight = form.weight * np.where(is_linear, 1.0, np.where(row == column, -2.0, -1.0))
    other_variable = np.where(i == size, form.first, np.where(j == size, form.second, ONE))
    form = form._replace(weight=weight, factor=multiply_refs(dag, form.factor, other_variable))
    return pattern, form.sum_coefficients(dag, entry, pattern.entry_count + size)
