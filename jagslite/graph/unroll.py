"""Unroll a block's relations into named arrays of expression nodes, and stochastic factors."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite import library
from jagslite.errors import Error, LimitError, ModelError
from jagslite.graph import arrays, layout, suggestions, variables
from jagslite.graph.arrays import (
    Array,
    CensoringBounds,
    DeferredArray,
    Extension,
    Factor,
    InputArray,
    IterationSpace,
    Relation,
    describe_shape,
    find_references,
    squeeze_shape,
)
from jagslite.graph.distributions import build_distribution, find_distribution_spec
from jagslite.graph.expressions import Evaluator, group_by_shape
from jagslite.graph.order import iterate_relations, sort_topologically
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import ABSENT, NOT_A_NUMBER, encode_constants
from jagslite.ir.small_arrays import broadcast_array, fill_array, has_any
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, tree

if TYPE_CHECKING:
    from jagslite.graph.deferral import Deferral

_MAX_DEFINITION_DEPTH = 8  # of nested definitions; deeper reads get placeholders


class Unroller:
    """Defines relations in topological order, as far as entire relations can be ordered.

    An element that is read before its relation is defined, as in a recurrence, gets a placeholder
    variable. `placeholders` pairs these variables with their definitions.
    """

    def __init__(
        self,
        statements: Sequence[tree.Statement],
        declarations: Sequence[tree.Reference],
        data: Mapping[str, Floats],
        unreadable: Mapping[str, Error],
        inputs: Mapping[str, InputArray],
    ) -> None:
        self.dag = ExpressionGraph()
        self.evaluator = Evaluator(self)
        self.relations = [
            Relation(k, *pair) for k, pair in enumerate(iterate_relations(statements, ()))
        ]
        self.arrays = {name: self._build_input_array(name, x) for name, x in inputs.items()}
        self.factors: list[Factor] = []
        self.extensions: list[Extension] = []
        self.placeholders: list[tuple[Ints, Ints]] = []
        self.random_indices: list[tuple[Expr, int, tree.Expression]] = []
        self.data, self._unreadable = data, unreadable
        self._layout = layout.Layout(self.evaluator, declarations, data)
        self._by_name: dict[str, list[Relation]] = defaultdict(list)
        for relation in self.relations:
            self._by_name[relation.name].append(relation)
        self._declaring: set[str] = set()
        self._depth = 0
        self._inferred_values: dict[Relation, Expr] = {}  # of relations outside loops
        order, self.recursive_names = sort_topologically(self._by_name)
        self.deferral: Deferral | None = None
        has_large_data = any(x.size >= arrays.MIN_DEFERRED_SIZE for x in data.values())
        if has_large_data and not self.recursive_names:
            from jagslite.graph import deferral  # a small model does not import it

            self.deferral = deferral.Deferral(self.evaluator, self._layout, data, self.factors)
        for name in order:
            relation = self._by_name[name][0]
            try:
                if self.deferral and self._defer_array(name, self.deferral):
                    continue
                if self._declare_array(name) is not None:
                    for relation in self._by_name[name]:
                        self._define_relation(relation)
            except LimitError as error:
                raise LimitError(error.cause, error.position or relation.position) from None
            except MemoryError:
                cause = f"there is not enough memory to build `{name}`"
                raise LimitError(cause, relation.position) from None
            except RecursionError:
                cause = f"the size of `{name}` depends on too long a chain of other sizes"
                fix = "Look for a cycle, or declare some of the sizes with `var`."
                raise LimitError(cause, relation.position, fix) from None

    def resolve_array(self, reference: tree.Reference) -> Array:
        name = reference.name
        if name in self.arrays:
            return self.arrays[name]
        if name in self._declaring and name not in self.data:
            raise ModelError(f"the size of `{name}` depends on `{name}` itself", reference.position)
        array = (
            self._build_data_array(name) if name in self._declaring else self._declare_array(name)
        )
        if array is None:
            known = [*self.data, *self._by_name.keys() - {name}]
            counters = {loop.counter for relation in self.relations for loop in relation.loops}
            fix = suggestions.suggest_variable_fix(name, known, counters)
            if name in self._by_name:
                fix = "The loop that defines it has no iterations."
            raise ModelError(
                f"`{name}` is neither defined in the model nor given in the data",
                reference.position,
                fix,
            )
        return array

    def read_elements(self, array: Array, index: tuple[Ints, ...]) -> Ints:
        if array.relation is None and _is_row_per_iteration(index, array.refs.shape):
            return array.refs[:, None]  # a large design matrix needs no copy
        if array.relation is None and _is_entire_matrix(index, array.refs.shape):
            return array.refs[None]
        refs = array.refs[index]
        if array.relation is None or not has_any(is_pending := refs == ABSENT):
            return refs
        elements = np.unique(np.ravel_multi_index(index, array.refs.shape)[is_pending])
        if self._depth < _MAX_DEFINITION_DEPTH:
            for relation_index in np.unique(array.relation[elements]):
                if not self._reads_unsized_array(self.relations[relation_index]):
                    self._define_relation(self.relations[relation_index])
        flat = array.refs.reshape(-1)
        elements = elements[flat[elements] == ABSENT]
        flat[elements] = self.dag.add_variables(len(elements))
        return array.refs[index]

    def record_random_index(self, index: Expr, extent: int, expression: tree.Expression) -> None:
        self.random_indices.append((index, extent, expression))

    def _build_input_array(self, name: str, source: InputArray) -> Array:
        refs = np.where(
            np.isnan(source.constants), NOT_A_NUMBER, encode_constants(source.constants)
        )
        for is_integer in (False, True):
            mask = source.is_variable & (source.is_integer == is_integer)
            refs[mask] = self.dag.add_variables(int(mask.sum()), is_integer=is_integer)
        return Array(name, refs)

    def _build_data_array(self, name: str) -> Array:
        values = self._layout.get_shaped_data(name)
        if values.size < arrays.MIN_DEFERRED_SIZE:
            return Array(name, _encode_data(values), data=values)
        build_refs = functools.partial(_encode_data, values)
        return DeferredArray(name, values.shape, build_refs, None, values)

    def _defer_array(self, name: str, deferral: "Deferral") -> bool:
        """Create the array `name` without its nodes, if it is part of a large regression."""
        relation, *others = self._by_name[name]
        if others or name in self.arrays or name in self._unreadable:
            return False
        self._declaring.add(name)
        array = deferral.defer_relation(relation, self.data.get(name))
        self._declaring.discard(name)
        if array is not None:
            self.arrays[name] = array
        return array is not None

    def _declare_array(self, name: str) -> Array | None:
        """Create the array `name` and its variables, and assign each element to a relation."""
        if name in self.arrays:
            return self.arrays[name]
        if name in self._unreadable:
            raise self._unreadable[name]
        self._declaring.add(name)
        relations = [
            r for r in self._by_name.get(name, ()) if len(self._layout.get_iteration_space(r.loops))
        ]
        for relation in relations:
            relation.distribution_spec = find_distribution_spec(relation)
        extents = self._layout.resolve_extents(name, relations, self._infer_value_shape)
        self._declaring.remove(name)
        if extents is None:
            return None
        array = (
            self._build_data_array(name)
            if name in self.data
            else Array(name, fill_array(extents, NOT_A_NUMBER))
        )
        if relations:
            self._layout.assign_targets(array, relations, self.relations)
        for relation in relations:
            for _, elements in relation.targets:
                variables.create_variables(self.dag, array, relation, elements)
        self.arrays[name] = array
        return array

    def _reads_unsized_array(self, relation: Relation) -> bool:
        unsized = self._declaring - self.data.keys()
        return any(
            r.name in unsized for part in relation.get_right_side() for r in find_references(part)
        )

    def _infer_value_shape(self, relation: Relation) -> tuple[int, ...]:
        """Return the shape of a `relation` whose left side has no indices."""
        distribution, statement = relation.distribution_spec, relation.statement
        if distribution and distribution.rank == 0 and not distribution.observable:
            return ()
        if self._reads_unsized_array(relation):
            return ()  # a cycle, which is reported once the graph is complete
        space = self._layout.get_iteration_space(relation.loops).take(np.zeros(1, np.int64))
        if isinstance(statement, tree.Deterministic) or (distribution and distribution.observable):
            value = self._evaluate_right_side(relation, space)
            if not (relation.loops or self.recursive_names):
                self._inferred_values[relation] = value
            return squeeze_shape(value.shape[1:])
        return build_distribution(self.evaluator, relation, space)[0].shape

    def _define_relation(self, relation: Relation) -> None:
        if relation.is_started:
            return
        relation.is_started = True
        self._depth += 1
        array, distribution = self.arrays[relation.name], relation.distribution_spec
        for space, elements in relation.targets:
            if distribution is None:
                self._assign_values(relation, array, space, elements)
                continue
            if distribution.observable:
                is_observed: Any = np.zeros(len(space), bool)
                if array.data is not None:
                    is_missing = np.isnan(array.data.reshape(-1)[elements])
                    is_observed = ~is_missing.reshape(len(space), -1).any(axis=1)
                self._assign_values(
                    relation,
                    array,
                    space.take(np.flatnonzero(~is_observed)),
                    elements[~is_observed],
                )
                space, elements = space.take(np.flatnonzero(is_observed)), elements[is_observed]
            if len(space):
                for iterations, distribution_and_limits in group_by_shape(
                    space, lambda part: build_distribution(self.evaluator, relation, part)
                ):
                    self._add_factor(
                        relation, array, elements[iterations], *distribution_and_limits
                    )
        self._depth -= 1

    def _evaluate_right_side(self, relation: Relation, space: IterationSpace) -> Expr:
        if relation in self._inferred_values and not self.placeholders:
            return self._inferred_values[relation]
        statement = relation.statement
        formula = (
            statement.value if isinstance(statement, tree.Deterministic) else statement.distribution
        )
        return self.evaluator.evaluate_expression(formula, space)

    def _assign_values(
        self, relation: Relation, array: Array, space: IterationSpace, elements: Ints
    ) -> None:
        if not len(space):
            return
        flat = array.refs.reshape(-1)
        for iterations, value in group_by_shape(
            space, lambda part: self._evaluate_right_side(relation, part)
        ):
            targets = elements[iterations]
            _check_shape(relation, targets.shape[1:], squeeze_shape(value.shape[1:]))
            refs = broadcast_array(value.refs.reshape(-1, *targets.shape[1:]), targets.shape)
            has_placeholder = flat[targets] != ABSENT
            if has_any(has_placeholder):
                self.placeholders.append((flat[targets[has_placeholder]], refs[has_placeholder]))
            flat[targets] = refs

    def _add_factor(
        self,
        relation: Relation,
        array: Array,
        elements: Ints,
        distribution: library.Distribution,
        limits: CensoringBounds,
    ) -> None:
        _check_shape(relation, elements.shape[1:], distribution.shape)
        x = Expr(self.dag, self.read_elements(array, np.unravel_index(elements, array.refs.shape)))
        factor = Factor(relation, array, elements, x, distribution, limits)
        if limits:
            description = (
                f"`I(,)` on a node with random parameters, on line {relation.position.line}"
            )
            self.extensions.append(Extension(description))
        assert array.relation is not None
        if has_any(array.relation[elements] != relation.index):
            self._check_computed_observations(factor)
        elif distribution.spec.is_atomic and x.is_symbolic.any():
            self.factors.append(
                variables.convert_pick_to_bernoulli(
                    factor.take(np.flatnonzero(x.is_symbolic)), self.placeholders
                )
            )
            if x.is_symbolic.all():
                return
            factor = factor.take(np.flatnonzero(~x.is_symbolic))
        elif not x.is_constant:
            variables.narrow_to_support(factor, self.placeholders)
        self.factors.append(factor)

    def _check_computed_observations(self, factor: Factor) -> None:
        """Raise unless the elements with both `<-` and `~` are observations, as in WinBUGS.

        They are computed from data, or are dummy observations such as `zeros[i] <- 0`. A constant
        among unknown elements, as in `a[1] <- 0` before a loop over all of `a`, is a mistake.
        """
        assert factor.array.relation is not None
        relation, name = factor.relation, factor.array.name
        relation_indices = factor.array.relation[factor.elements]
        for other in (self.relations[index] for index in np.unique(relation_indices)):
            if other is relation:
                continue
            computed = relation_indices == other.index
            error = layout.build_duplicate_definition_error(
                factor.array, int(factor.elements[computed][0]), relation, other
            )
            description = f"an observation that `<-` defines, on line {other.position.line}"
            if _find_read_names(other) & self.data.keys():
                if factor.x.is_symbolic[computed].any():
                    raise error
                self.extensions.append(Extension(description))
                continue
            is_informative = any(parent.is_symbolic.any() for parent in factor.get_parents())
            if factor.x.is_symbolic.any() or not is_informative:
                raise error
            is_dummy = not any(name in _find_read_names(reader) for reader in self.relations)
            self.extensions.append(Extension(description, error, is_dummy))

    def expand_rows(self) -> None:
        """Create all deferred nodes, and discard the regressions that summarise them."""
        if deferral := self.deferral:
            for name in deferral.predictors:
                _ = self.arrays[name].refs
            for regression in deferral.regressions:
                _ = regression.factor.distribution.parameters
            self.deferral = None
            for array in self.arrays.values():
                if isinstance(array, DeferredArray) and array.relation is None:
                    array.release_refs()  # the operands of the rows are a copy of them

    def resolve_placeholders(self) -> None:
        """Replace every placeholder by its definition. Raises `CycleError`."""
        if not self.placeholders:
            return
        self.expand_rows()
        ref_arrays = [array.refs for array in self.arrays.values() if array.relation is not None]
        ref_arrays += [x.refs for factor in self.factors for x in (factor.x, *factor.get_parents())]
        ref_arrays += [index.refs for index, _, _ in self.random_indices]
        nodes, definitions = (
            np.concatenate(parts) for parts in zip(*self.placeholders, strict=True)
        )
        substituted = self.dag.substitute(
            np.concatenate([refs.ravel() for refs in ref_arrays]), nodes, definitions
        )
        parts = np.split(substituted, np.cumsum([refs.size for refs in ref_arrays]))
        images = (part.reshape(refs.shape) for part, refs in zip(parts, ref_arrays, strict=False))

        def take_resolved(x: Expr | None) -> Expr | None:
            return x and Expr(self.dag, next(images))

        for array in self.arrays.values():
            if array.relation is not None:
                array.refs = next(images)
        for factor in self.factors:
            factor.x, distribution = Expr(self.dag, next(images)), factor.distribution
            parameters = [Expr(self.dag, next(images)) for _ in distribution.parameters]
            factor.distribution = library.Distribution(
                distribution.spec,
                parameters,
                take_resolved(distribution.lower),
                take_resolved(distribution.upper),
                self.dag,
            )
            factor.censoring_bounds = factor.censoring_bounds and (
                take_resolved(factor.censoring_bounds[0]),
                take_resolved(factor.censoring_bounds[1]),
            )
        self.random_indices = [
            (Expr(self.dag, next(images)), n, e) for _, n, e in self.random_indices
        ]


def _encode_data(values: Floats) -> Ints:
    refs = encode_constants(values)
    refs[np.isnan(values)] = NOT_A_NUMBER
    return refs


def _find_read_names(relation: Relation) -> set[str]:
    return {r.name for part in relation.get_right_side() for r in find_references(part)}


def _is_row_per_iteration(index: tuple[Ints, ...], shape: tuple[int, ...]) -> bool:
    """Return whether iteration i of `index` reads all of row i of a matrix."""
    if len(index) != 2 or [part.shape for part in index] != [(shape[0], 1, 1), (1, 1, shape[-1])]:
        return False
    return all((part.ravel() == np.arange(part.size)).all() for part in index)


def _is_entire_matrix(index: tuple[Ints, ...], shape: tuple[int, ...]) -> bool:
    """Return whether `index` reads all of a matrix, whatever the iteration."""
    return len(index) == 2 and _is_row_per_iteration((index[0].swapaxes(0, 1), index[1]), shape)


def _check_shape(relation: Relation, left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if left != right:
        target = format_expression(relation.statement.target)
        cause = (
            f"`{target}` is {describe_shape(left)}, but its right side is {describe_shape(right)}"
        )
        fix = "" if left else "Check for a missing index."
        if math.prod(right) == 1:
            fix = "Write a loop over its elements."
        raise ModelError(cause, relation.position, fix)
