"""The density of a held-out set A of observations, given the training data and the top level.

With z the latent nodes of the units that A reads, θ every other latent node, and T the training
data,

    p(y_A | y_T, θ) = ∫ p(y_A, y_T, z | θ) dz / ∫ p(y_T, z | θ) dz.

Only the terms that read z differ between the two integrals, which factorise over the units. This
is the integrated importance sampling of Li, Qiu, Zhang and Feng (2016), extended to latent nodes
that several observations share.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jagslite.errors import LimitError
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import simplify_logs
from jagslite.ir.refs import ABSENT, ZERO
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.runtime.evaluation.draw_evaluation import find_inputs
from jagslite.runtime.evaluation.predictive.box_quadrature import BoxIntegrals
from jagslite.runtime.evaluation.predictive.conjugate_integrals import integrate_conjugate_nodes
from jagslite.runtime.evaluation.predictive.coordinates import build_coordinates
from jagslite.runtime.evaluation.predictive.discontinuities import (
    find_discontinuous_variables,
    flag_decisive_sets,
)
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.elimination import (
    MAX_TABLE_SIZE,
    plan_elimination,
    sum_out_nodes,
)
from jagslite.runtime.evaluation.predictive.quadrature import Integrals
from jagslite.runtime.evaluation.predictive.terms import ModelTerms, NodeKind
from jagslite.runtime.evaluation.predictive.units import Unit, UnitSelector, find_local_nodes

_MAX_FULL_RANGE = 32  # a discrete node with more values is summed over a window around its draws
_MAX_WINDOW_SIZE = 8192
_WINDOW_TOLERANCE = 0.005  # of the change in the total score when the windows grow
_PILOT_ROW_COUNT = 32
_MAX_RELATIVE_ERROR = 8.0  # of quadrature, as a multiple of its tolerance
# Costly integrals are evaluated at a subset of the draws. Their Monte Carlo error is that of the
# top-level nodes alone, which is about √(p / 2 / rows) in total.
_OPERATION_BUDGET, _MIN_ROW_COUNT = 200_000_000, 1000
_BOX_OPERATION_BUDGET, _MIN_BOX_ROW_COUNT = 4_000_000_000, 250  # for thousands of points each
_MAX_STORED_VALUES = 100_000_000


class _Query(NamedTuple):
    unit: Unit
    omitted_terms: tuple[int, ...]


@dataclass
class _Batch:
    """Units with one structure, none of which reads a node of another."""

    queries: dict[Unit, list[int]] = field(default_factory=dict)  # indices of each unit's queries
    integrated_nodes: set[int] = field(default_factory=set)
    read_nodes: set[int] = field(default_factory=set)


class _Evaluator(NamedTuple):
    """The score of set s is Σᵢ coefficients[s, i] · (the `sums`, and then the `integrals`)ᵢ."""

    sums: Expr
    integrals: list[Integrals | BoxIntegrals]
    coefficients: sparse.csr_array

    def estimate_cost(self, draws: DrawTable) -> int:
        dag = self.sums.dag
        cost = int(dag.estimate_costs(np.flatnonzero(dag.mark_ancestors(self.sums.refs))).sum())
        return 4 * cost + sum(each.select_rule(draws) for each in self.integrals)

    @property
    def has_large_error(self) -> bool:
        """Whether a rule that `estimate_cost` selected is far from the tolerance."""
        return any(not x.relative_error <= _MAX_RELATIVE_ERROR for x in self.integrals)

    def evaluate_sets(self, draws: DrawTable) -> Floats:
        parts = [draws.evaluate_rows(self.sums), *(x.integrate_rows(draws) for x in self.integrals)]
        values = self.coefficients @ np.concatenate([part.T for part in parts])
        values[np.isnan(values)] = -np.inf
        return np.asarray(values.reshape(len(values), *draws.values.shape[:2]))


class PredictiveLikelihood:
    """`term_sets` holds the held-out set of each term, or `NO_SET`.

    `read_draws` returns posterior draws, as (chain, draw, variable). `draws` holds those of all
    the variables that the scores need.
    """

    def __init__(
        self,
        terms: ModelTerms,
        term_sets: Ints,
        read_draws: Callable[[Ints], Floats],
    ) -> None:
        self.terms, self.term_sets = terms, term_sets
        order = np.argsort(term_sets, kind="stable")
        bounds = term_sets[order].searchsorted(np.arange(term_sets.max() + 2)).tolist()
        self.set_terms = [order[a:b].tolist() for a, b in itertools.pairwise(bounds)]
        self.is_local, self._owners = find_local_nodes(terms, term_sets)
        self._jump_variables = find_discontinuous_variables(terms, self.is_local)
        self._jump_terms = np.flatnonzero(
            gather_mask(terms.dag.mark_descendants(self._jump_variables), terms.refs)
        )
        needed = [
            order[bounds[0] :],
            terms.edge_terms[self.is_local[terms.edge_nodes]],
            self._jump_terms,
        ]
        variables = find_inputs(Expr(terms.dag, terms.refs[np.concatenate(needed)]))
        local_variables = terms.get_variables(np.flatnonzero(self.is_local))
        variables = np.unique(np.concatenate([variables, local_variables, self._jump_variables]))
        self.draws = DrawTable(variables, read_draws(variables))
        self._is_discrete = self.is_local & (terms.kinds == NodeKind.DISCRETE)
        self._support, self._sampled_range = self._find_ranges()
        low, high = self._compute_windows(1)
        sizes = np.where(self._is_discrete, high - low + 1, 0).astype(np.int64)
        # Rounding the sizes up lets more units share a batch.
        self._sizes = np.where(sizes > _MAX_FULL_RANGE, 2 ** np.frexp(sizes - 1)[1], sizes)
        self._is_windowed = self._is_discrete & np.not_equal((low, high), self._support).any(axis=0)
        self.is_local &= self._sizes <= MAX_TABLE_SIZE
        self._is_sparse_simplex = np.zeros_like(self.is_local)
        self._selector = self._create_selector()
        self._coordinates = build_coordinates(terms, self.is_local)
        uniform = [f.x.refs.ravel() for f in terms.latent if f.distribution.spec.name == "dunif"]
        self._is_uniform = terms.dag.build_mask(np.concatenate([NO_NODES, *uniform]))
        self._prior_terms = terms.prior_terms.tolist()
        self.row_cost = 0  # the operations for each draw in the last call of `evaluate_sets`

    def _create_selector(self) -> UnitSelector:
        return UnitSelector(
            self.terms, self.term_sets, self.is_local, self._owners, self._sizes, self._is_windowed
        )

    def flag_decisive_sets(self) -> Mask:
        """Return a mask of the sets whose importance weights may hide an infinite variance.

        Those rule out values of a top-level node, or own a simplex that is not integrated out.
        """
        is_decisive = flag_decisive_sets(
            self.terms, self.term_sets, self._jump_variables, self._jump_terms, self.draws
        )
        owners = self._owners[self._is_sparse_simplex]
        is_decisive[owners[owners >= 0]] = True
        return is_decisive

    def _find_ranges(self) -> tuple[Floats, Floats]:
        """Return the support and the range of the draws of each discrete node, as (2, node)."""
        terms, first_node = self.terms, 0
        support, sampled = np.zeros((2, 2, len(terms.kinds)))
        for factor in terms.latent:
            rows = np.flatnonzero(self._is_discrete[first_node : first_node + len(factor)])
            if len(rows):
                part, nodes = factor.take(rows), first_node + rows
                low, high = (x.refs.ravel() for x in part.distribution.build_support_bounds())
                x = part.x.refs.ravel()
                support[0, nodes] = np.ceil(np.fmax(terms.dag.get_bounds(low)[0], terms.dag.low[x]))
                support[1, nodes] = np.fmin(terms.dag.get_bounds(high)[1], terms.dag.high[x]) // 1
                values = self.draws.get_rows(x)
                sampled[:, nodes] = values.min(axis=0), values.max(axis=0)
            first_node += len(factor)
        support[1, np.isnan(support[1])] = np.inf
        return support, sampled

    def _compute_windows(self, growth: int) -> tuple[Floats, Floats]:
        """Return the lowest and the highest value over which each discrete node is summed."""
        (low, high), (minimum, maximum) = self._support, self._sampled_range
        margin = np.where(
            high - low < _MAX_FULL_RANGE, np.inf, growth * (3 + (maximum - minimum) // 3)
        )
        return np.maximum(low, minimum - margin), np.minimum(high, maximum + margin)

    def evaluate_sets(
        self, sets: Sequence[int], draws: DrawTable, withheld_sets: Sequence[int] = ()
    ) -> Floats:
        """Return log p(y_A | y_T, θ) for each A in `sets`, as (set, chain, draw).

        The training data T are all but A and `withheld_sets`. The draws may be thinned.
        """
        if len(sets) * min(draws.row_count, _MIN_ROW_COUNT) > 3 * _MAX_STORED_VALUES:
            cause = f"the scores of {len(sets):,} observations would exceed the memory limit"
            raise LimitError(cause, fix="Score them in parts, such as `names='y[1:100000]'`.")
        plain_terms, queries, coefficients = self._collect_queries(sets, withheld_sets)
        evaluator = self._build_evaluator(plain_terms, queries, coefficients, 1)
        cost, growth = evaluator.estimate_cost(draws), 1
        is_simplex = self.is_local & (self.terms.kinds == NodeKind.SIMPLEX)
        # Only the first call may decide this, as bridges compare the scores of different calls.
        if not self.row_cost and is_simplex.any() and evaluator.has_large_error:
            self._is_sparse_simplex = is_simplex
            self.is_local &= ~is_simplex  # quadrature cannot follow shapes far below 1
            self._selector = self._create_selector()
            return self.evaluate_sets(sets, draws, withheld_sets)
        pilot, previous = draws.thin_draws(_PILOT_ROW_COUNT), None
        is_windowed = self._is_windowed[[node for query in queries for node in query.unit.nodes]]
        while is_windowed.any():
            low, high = self._compute_windows(growth := 2 * growth)
            if (high - low)[self.is_local].max() > _MAX_WINDOW_SIZE:
                break
            wider = self._build_evaluator(plain_terms, queries, coefficients, growth)
            wider_cost = wider.estimate_cost(draws)
            previous = evaluator.evaluate_sets(pilot) if previous is None else previous
            values = wider.evaluate_sets(pilot)
            changes = np.where(values == previous, 0, np.abs(values - previous))
            if changes.mean(axis=(1, 2)).sum() < _WINDOW_TOLERANCE:
                break
            evaluator, cost, previous = wider, wider_cost, values
        self.row_cost = cost + 100 * len(sets)
        row_count = _MAX_STORED_VALUES // len(sets)
        if queries:
            row_count = min(row_count, _OPERATION_BUDGET // self.row_cost)
        min_row_count = _MIN_ROW_COUNT
        if any(isinstance(each, BoxIntegrals) for each in evaluator.integrals):
            affordable_count = _BOX_OPERATION_BUDGET // self.row_cost
            min_row_count = min(max(affordable_count, _MIN_BOX_ROW_COUNT), _MIN_ROW_COUNT)
        return evaluator.evaluate_sets(draws.thin_draws(max(row_count, min_row_count)))

    def _collect_queries(
        self, sets: Sequence[int], withheld_sets: Sequence[int]
    ) -> tuple[Ints, list[_Query], sparse.csr_array]:
        """Return the terms outside any unit, the integrals, and the signs of both in each score."""
        withheld = {term for index in withheld_sets for term in self.set_terms[index]}
        plain_terms, plain_rows, queries = [], [], dict[_Query, int]()
        entries: list[tuple[int, int, int]] = []  # sign, row, query
        for row, index in enumerate(sets):
            own_terms = set(self.set_terms[index])
            remaining = own_terms.copy()
            for unit in self._selector.select_units(index, self.set_terms[index]):
                remaining.difference_update(unit.terms)
                omitted = tuple(t for t in unit.terms if t in own_terms or t in withheld)
                numerator = _Query(unit, tuple(t for t in omitted if t not in own_terms))
                entries.append((1, row, queries.setdefault(numerator, len(queries))))
                priors = map(self._prior_terms.__getitem__, unit.nodes)
                if set(unit.terms).difference(omitted, priors):  # the priors alone integrate to 1
                    entries.append(
                        (-1, row, queries.setdefault(_Query(unit, omitted), len(queries)))
                    )
            plain_terms += sorted(remaining)
            plain_rows += [row] * len(remaining)
        signs, rows, columns = np.array(entries, np.int64).reshape(-1, 3).T
        indices = (
            np.concatenate([np.array(plain_rows, np.int64), rows]),
            np.concatenate([np.arange(len(plain_terms)), len(plain_terms) + columns]),
        )
        coefficients = sparse.csr_array(
            (np.concatenate([np.ones(len(plain_terms)), signs]), indices)
        )
        return np.array(plain_terms, np.int64), list(queries), coefficients

    def _group_queries(self, queries: list[_Query]) -> Iterator[_Batch]:
        by_unit: dict[Unit, list[int]] = {}
        for index, query in enumerate(queries):
            by_unit.setdefault(query.unit, []).append(index)
        batches: dict[object, list[_Batch]] = {}
        node_shapes = list(
            zip(
                self._sizes.tolist(),
                self.terms.dimensions.tolist(),
                self.terms.kinds.tolist(),
                strict=True,
            )
        )
        for unit, indices in by_unit.items():
            read_nodes = {node for term in unit.terms for node in self._selector.term_nodes[term]}
            similar = batches.setdefault((unit.scopes, *(node_shapes[n] for n in unit.nodes)), [])
            for batch in similar:
                if batch.read_nodes.isdisjoint(unit.nodes) and read_nodes.isdisjoint(
                    batch.integrated_nodes
                ):
                    break
            else:
                similar.append(batch := _Batch())
            batch.queries[unit] = indices
            batch.integrated_nodes.update(unit.nodes)
            batch.read_nodes |= read_nodes
        return (batch for similar in batches.values() for batch in similar)

    def _build_evaluator(
        self, plain_terms: Ints, queries: list[_Query], coefficients: sparse.csr_array, growth: int
    ) -> _Evaluator:
        """Return an evaluator in which equal sums and equal integrals are computed once."""
        dag, windows = self.terms.dag, self._compute_windows(growth)
        refs = np.concatenate([self.terms.refs[plain_terms], np.full(len(queries), ZERO)])
        by_dimension: dict[int, list[tuple[Ints, Ints]]] = {}
        for batch in self._group_queries(queries):
            columns = len(plain_terms) + np.concatenate(list(batch.queries.values()))
            refs[columns], variables = self._build_integrands(batch, queries, windows)
            if variables.size:
                by_dimension.setdefault(variables.shape[1], []).append((columns, variables))
        is_sum, targets = np.ones(len(refs), bool), np.empty(len(refs), np.int64)
        groups = [tuple(map(np.concatenate, zip(*x, strict=True))) for x in by_dimension.values()]
        for columns, _ in groups:
            is_sum[columns] = False
        sums, targets[is_sum] = np.unique(refs[is_sum], return_inverse=True)
        integrals, count, weights = [], len(sums), coefficients.sum(axis=0)
        for columns, variables in groups:
            distinct, inverse = self._build_integrals(refs[columns], variables, weights[columns])
            integrals.append(distinct)
            targets[columns] = count + inverse
            count += int(inverse.max()) + 1
        selection = sparse.csr_array((np.ones(len(refs)), (np.arange(len(refs)), targets)))
        return _Evaluator(Expr(dag, sums), integrals, coefficients @ selection)

    def _build_integrands(
        self, batch: _Batch, queries: list[_Query], windows: tuple[Floats, Floats]
    ) -> tuple[Ints, Ints]:
        """Return each query's log integrand, and the variables that have its coordinates."""
        terms, table, dag = self.terms, self._coordinates, self.terms.dag
        units = list(batch.queries)
        nodes, unit_terms = (np.array([unit[k] for unit in units]) for k in range(2))
        row_units = np.repeat(np.arange(len(units)), list(map(len, batch.queries.values())))
        omitted = [queries[i].omitted_terms for each in batch.queries.values() for i in each]
        keys = [row * len(terms.refs) + term for row, each in enumerate(omitted) for term in each]
        rows = np.arange(len(row_units))[:, None]
        is_included: Mask = ~np.isin(rows * len(terms.refs) + unit_terms[row_units], keys)
        is_discrete, scopes = self._is_discrete[nodes[0]], units[0].scopes
        x = terms.get_variables(nodes[:, ~is_discrete].ravel()).reshape(len(units), -1)
        summands = Expr(dag, terms.refs[unit_terms])
        if x.size and nodes.shape[1] == 1:
            total = Expr(dag, np.where(is_included, summands.refs[row_units], ZERO)).sum()
            is_simplex = terms.kinds[nodes[0, 0]] == NodeKind.SIMPLEX
            exact = integrate_conjugate_nodes(total, Expr(dag, x[row_units]), is_simplex)
            if exact is not None:
                return exact.refs, x[row_units, :0]
        if x.size:
            # A node's Jacobian reads what its prior reads, so it is added to that term.
            first_new_node, owners = (
                len(dag),
                np.repeat(nodes, np.diff(terms.node_starts)[nodes[0]] * ~is_discrete, axis=1),
            )
            is_prior = unit_terms[:, :, None] == terms.prior_terms[owners][:, None]
            jacobians = Expr(dag, np.where(is_prior, table.log_jacobians[x][:, None], ZERO))
            refs = dag.substitute(
                (summands + jacobians.sum()).refs, x.ravel(), table.values[x].ravel()
            )
            summands = simplify_logs(Expr(dag, refs), first_new_node)
        if is_discrete.any():
            discrete = nodes[:, is_discrete]
            plan = plan_elimination(tuple(self._sizes[discrete[0]].tolist()), scopes)
            assert plan
            variables = terms.get_variables(discrete.ravel()).reshape(discrete.shape)
            limits = windows[0][discrete], windows[1][discrete]
            total = sum_out_nodes(summands, variables, limits, scopes, plan, row_units, is_included)
        else:
            total = Expr(dag, np.where(is_included, summands.refs[row_units], ZERO)).sum()
        return total.refs, x[:, table.variables[x[0]] != ABSENT][row_units]

    def _build_integrals(
        self, refs: Ints, x: Ints, weights: Floats
    ) -> tuple[Integrals | BoxIntegrals, Ints]:
        """Return the distinct integrals of `refs`, and the index of each ref among them.

        `x` is (integral, dimension). Each distinct integral gets coordinates of its own.
        """
        dag, u = self.terms.dag, self._coordinates.variables[x]
        shared = np.broadcast_to(dag.add_variables(u.shape[1]), u.shape)
        canonical = _rename_variables(Expr(dag, refs), u, shared)
        _, first, inverse = np.unique(canonical.refs, return_index=True, return_inverse=True)
        own = dag.add_variables(u[first].size).reshape(u.shape[1], -1)
        integrands = _rename_variables(Expr(dag, refs[first]), u[first], own.T)
        inverses = Expr(dag, self._coordinates.inverses[x[first].T].ravel())
        starts = self.draws.thin_draws(64).evaluate_rows(inverses).reshape(-1, *own.shape)
        starts = np.nan_to_num(starts, nan=0.0, posinf=30.0, neginf=-30.0)
        weights = np.bincount(inverse, weights).astype(np.float64)
        integrals = Integrals(integrands, own, starts, weights, corrects_tails=True)
        if u.shape[1] == 2 and self._is_uniform[x].all():
            return BoxIntegrals(integrals, canonical[first], shared[0]), inverse
        return integrals, inverse


def _rename_variables(x: Expr, old: Ints, new: Ints) -> Expr:
    """Return each x[i] with the variables `old[i]` replaced by `new[i]`.

    One substitution serves all the rows that do not replace a variable in two ways.
    """
    refs, pending = x.refs.copy(), np.arange(len(old))
    while len(pending):
        first_rows = np.full(len(x.dag), len(old))
        np.minimum.at(first_rows, old[pending], pending[:, None])
        definitions = np.full(len(x.dag), ABSENT)
        is_first = first_rows[old[pending]] == pending[:, None]
        definitions[old[pending][is_first]] = new[pending][is_first]
        is_ready = (definitions[old[pending]] == new[pending]).all(axis=1)
        rows, pending = pending[is_ready], pending[~is_ready]
        refs[rows] = x.dag.substitute(refs[rows], old[rows].ravel(), new[rows].ravel())
    return Expr(x.dag, refs)
