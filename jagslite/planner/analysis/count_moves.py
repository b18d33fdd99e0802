"""Directions in which linked counts can move together, and their colour classes.

A density reads counts x through linear forms with integer coefficients, such as a population
N = survivors + recruits. A form that the data determine closely blocks a change of one count, but
not a change of several that cancels in it. The directions are:
    - each count alone;
    - pairs of counts that cancel in a form;
    - a count, with the binomial counts whose sizes it changes, so that their failures stay fixed.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Ints
from jagslite.library.discrete import BINOMIAL

SparseVector = dict[int, int]  # the nonzero coefficients, by node
_MAX_FULLY_PAIRED_SIZE = 4  # in a longer form, only neighbouring counts are paired
_MAX_PATH_LENGTH = 12  # of a direction that follows binomial sizes


class MoveClass(NamedTuple):
    """Moves of which no two change the same term."""

    changes: list[SparseVector]  # for each move, the change of each count and form per unit step
    term_indices: Ints
    term_moves: Ints  # the index in `changes` of the move that changes each of those terms


class CountForms:
    """The linear forms through which `terms` read `counts`. Each count is a form too."""

    def __init__(self, terms: Terms, counts: Ints) -> None:
        dag = terms.dag
        self.counts = counts
        self.coefficients: dict[int, SparseVector] = {x: {x: 1} for x in counts.tolist()}
        inputs: dict[int, set[int]] = {x: {x} for x in counts.tolist()}  # the forms a node reads
        is_used = dag.mark_descendants(counts) & dag.mark_ancestors(terms.refs)
        is_used[counts] = False
        for node in np.flatnonzero(is_used).tolist():
            operands = dag.operands[dag.start[node] : dag.start[node + 1]]
            if dag.code[node] == op.SUM and (form := self._combine_forms(operands, inputs)):
                self.coefficients[node], inputs[node] = form, {node}
            else:
                inputs[node] = set().union(*(inputs.get(ref, ()) for ref in operands.tolist()))
        self.term_indices: dict[int, list[int]] = defaultdict(list)  # of the terms that read a form
        for index, refs in enumerate(zip(terms.left.tolist(), terms.right.tolist(), strict=True)):
            for node in set().union(*(inputs.get(ref, ()) for ref in refs)):
                self.term_indices[node].append(index)
        self.sums = np.setdiff1d(np.array(list(self.term_indices), np.int64), counts)

    def _combine_forms(self, operands: Ints, inputs: dict[int, set[int]]) -> SparseVector | None:
        """Return the coefficients of the sum with `operands`, or None if it is not a form."""
        result: SparseVector = defaultdict(int)
        values = decode_constants(operands).tolist()
        refs = operands.tolist()
        for index, ref in enumerate(refs):
            if ref in inputs:
                weight = values[index ^ 1]  # NaN if the other factor is a node
                if ref not in self.coefficients or not weight.is_integer():
                    return None
                for count, coefficient in self.coefficients[ref].items():
                    result[count] += int(weight) * coefficient
        return {count: coefficient for count, coefficient in result.items() if coefficient}


def find_directions(forms: CountForms, factors: list[Factor]) -> list[SparseVector]:
    """Return the distinct directions. `factors` define the counts."""
    relations = {x: f.relation.index for f in factors for x in f.x.refs.ravel().tolist()}
    directions = [{x: 1} for x in forms.counts.tolist()]
    for node in forms.sums.tolist():
        form = forms.coefficients[node]
        for x, y in _list_pairs(sorted(form), relations):
            if abs(form[x]) == abs(form[y]):
                directions.append({x: 1, y: -form[x] // form[y]})
    directions += _find_paths(forms, factors)
    distinct = {}
    for direction in directions:
        sign = 1 if direction[min(direction)] > 0 else -1
        distinct[tuple(sorted((x, sign * a) for x, a in direction.items()))] = direction
    return list(distinct.values())


def _list_pairs(counts: list[int], relations: dict[int, int]) -> list[tuple[int, int]]:
    """Pair neighbours within each relation, and the last counts of different relations."""
    if len(counts) <= _MAX_FULLY_PAIRED_SIZE:
        return list(itertools.combinations(counts, 2))
    groups: dict[int, list[int]] = defaultdict(list)
    for x in counts:
        groups[relations[x]].append(x)
    pairs = [pair for group in groups.values() for pair in itertools.pairwise(group)]
    return pairs + list(itertools.pairwise(group[-1] for group in groups.values()))


def _find_paths(forms: CountForms, factors: list[Factor]) -> list[SparseVector]:
    """Return the short directions (I − M)⁻¹e, where Mx is the size of each binomial count."""
    children: dict[int, SparseVector] = defaultdict(dict)
    for factor in factors:
        if factor.distribution.spec is BINOMIAL:
            sizes = np.broadcast_to(factor.distribution.arguments[1].refs, factor.x.shape)
            for child, size in zip(factor.x.refs.tolist(), sizes.tolist(), strict=True):
                for x, coefficient in forms.coefficients.get(size, {}).items():
                    children[x][child] = coefficient
    paths = []
    for start in list(children):
        path, pending = defaultdict[int, int](int), {start: 1}
        for _ in range(_MAX_PATH_LENGTH):
            if not pending:
                break
            x = min(pending)
            change = pending.pop(x)
            path[x] += change
            for child, coefficient in children.get(x, {}).items():
                pending[child] = pending.get(child, 0) + change * coefficient
            pending = {x: change for x, change in pending.items() if change}
        if not pending:
            paths.append({x: change for x, change in path.items() if change})
    return paths


def color_moves(forms: CountForms, directions: list[SparseVector]) -> list[MoveClass]:
    """Colour the moves along `directions` greedily."""
    columns: dict[int, SparseVector] = defaultdict(dict)
    for node in [*forms.counts.tolist(), *forms.sums.tolist()]:
        for x, coefficient in forms.coefficients[node].items():
            columns[x][node] = coefficient
    classes: list[tuple[list[SparseVector], dict[int, int]]] = []
    for direction in directions:
        change: SparseVector = defaultdict(int)
        for x, step in direction.items():
            for node, coefficient in columns[x].items():
                change[node] += step * coefficient
        change = {node: step for node, step in change.items() if step}
        # A count is a key too, as ~count, in case two moves change it but no term reads it.
        keys = {k for node in change for k in forms.term_indices.get(node, [~node])}
        free = (pair for pair in classes if pair[1].keys().isdisjoint(keys))
        if (color := next(free, None)) is None:
            classes.append(color := ([], {}))
        color[1].update(dict.fromkeys(keys, len(color[0])))
        color[0].append(change)
    tables = [np.array([*moves.items()], np.int64) for _, moves in classes]
    return [
        MoveClass(changes, *table[table[:, 0] >= 0].T)
        for (changes, _), table in zip(classes, tables, strict=True)
    ]


def replace_sums_with_variables(terms: Terms, sums: Ints) -> tuple[Terms, Ints]:
    """Return `terms`, in their order, with a new variable for each of `sums`, and the variables."""
    dag = terms.dag
    variables = dag.add_variables(len(sums))
    left, right = dag.substitute(terms.refs, sums, variables).reshape(2, -1)
    return Terms(dag, terms.weight, left, right), variables
