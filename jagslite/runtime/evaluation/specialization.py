"""Rewrite a fitted model so that what does not belong to one row keeps its fitted value.

Each reference that `ReferenceClassifier` selects is redirected to a fitted copy of its variable.
"""

from dataclasses import replace

import numpy as np

from jagslite.errors import ModelError, Position
from jagslite.graph.arrays import Relation
from jagslite.graph.axes import find_operands
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.ir.expr import Expr
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats
from jagslite.language import format_expression, tree
from jagslite.runtime.evaluation.dependencies import (
    Dependencies,
    build_pruned_tree,
    find_names,
    is_stochastic,
)
from jagslite.runtime.evaluation.dimensions import (
    Dimension,
    find_counters,
    get_function_name,
    get_loops,
    is_elementwise,
    is_range,
)
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.new_data import NewData
from jagslite.runtime.evaluation.references import Context, ReferenceClassifier

_FITTED_SUFFIX = " (fitted)"  # no name in a model has a space


class SpecializedModel:
    """The part of `model` that the variables `names` depend on, built on `data`.

    `fitted_copies` maps the name of each fitted copy in `graph` to the fitted variable.
    `affected_names` holds the stochastic variables whose parameters read changed data.
    """

    def __init__(self, model: FittedModel, data: NewData, names: set[str]) -> None:
        self._model, self._data, self._dimensions = model, data, model.dimensions
        self._classifier = ReferenceClassifier(model, data)
        self._extra_values: dict[str, Floats] = {}
        self._blocks: tuple[list[Relation], list[Relation]] = [], []
        self._mixed_copies: set[str] = set()
        self.fitted_copies: dict[str, str] = {}
        for relation in model.relations:
            if relation in data.dropped_relations or relation.name not in model.arrays:
                continue
            if (
                relation in model.data_relations
                and relation.name not in self._classifier.affected_names
            ):
                fitted = model.arrays[relation.name]
                self._extra_values[relation.name] = decode_constants(fitted.refs)
            else:
                self._add_relation(relation, relation.name, frozenset())
        declarations = [self._rewrite_declaration(each) for each in model.tree.declarations]
        model_tree, required = build_pruned_tree(
            model.tree.text, declarations, *self._blocks, names
        )
        data.check_covariates(required)
        self.graph: Graph = build_graph(
            model_tree, data.build_dataset(self._extra_values), model.key
        )
        relations = [*self._blocks[0], *self._blocks[1]]
        formulas = Dependencies([r for r in relations if not is_stochastic(r)])
        changed = formulas.find_descendants(data.changed_names)
        self.affected_names = {
            r.name
            for r in relations
            if is_stochastic(r) and changed & find_names(r.get_right_side())
        }

    def _rewrite_declaration(self, declaration: tree.Reference) -> tree.Reference:
        axes = self._dimensions.get_axes(declaration.name)
        if not declaration.indices or len(axes) != len(declaration.indices):
            return declaration
        sizes = zip(declaration.indices, axes, strict=True)
        return replace(
            declaration, indices=tuple(x and self._resize_literal(x, axis) for x, axis in sizes)
        )

    def _resize_literal(self, end: tree.Expression, dimension: Dimension) -> tree.Expression:
        """Return the new length of `dimension` if `end` is its fitted length as a number."""
        if isinstance(end, tree.Number) and dimension in self._data.resized_by:
            fitted_length, length = self._data.lengths[dimension]
            if end.value == fitted_length:
                return tree.Number(length, end.position)
        return end

    def _add_relation(self, relation: Relation, name: str, fitted_axes: frozenset[int]) -> None:
        """Add `relation` as a definition of `name`, whose `fitted_axes` keep the fitted units."""
        statement, loops = relation.statement, get_loops(relation)
        indices = statement.target.indices or ()
        fitted_counters = frozenset(
            counter
            for axis, index in enumerate(indices)
            if axis in fitted_axes and index
            for counter in find_counters(index, loops)
        )
        context = Context(relation, loops, fitted_counters=fitted_counters)
        size, fitted = replace(context, is_size=True), replace(context, is_fitted=True)
        new_loops = tuple(
            replace(
                loop,
                values=self._rewrite(
                    loop.values, fitted if loop.counter in fitted_counters else size
                ),
            )
            for loop in relation.loops
        )
        new_indices = tuple(
            index and self._rewrite(index, fitted if axis in fitted_axes else size)
            for axis, index in enumerate(indices)
        )
        new_indices = new_indices or self._build_single_row_indices(relation)
        target = tree.Reference(name, new_indices or None, statement.target.position)
        if isinstance(statement, tree.Deterministic):
            is_size = name in self._dimensions.size_names
            statement = tree.Deterministic(
                target, self._rewrite(statement.value, size if is_size else context)
            )
        else:
            call, bounds = statement.distribution, statement.bounds
            if bounds:
                lower, upper = (
                    x and self._rewrite(x, context) for x in (bounds.lower, bounds.upper)
                )
                bounds = replace(bounds, lower=lower, upper=upper)
            statement = tree.Stochastic(target, self._rewrite_arguments(call, context), bounds)
        block = self._blocks[relation not in self._model.data_relations]
        block.append(Relation(len(block), statement, new_loops))

    def _build_single_row_indices(self, relation: Relation) -> tuple[tree.Expression, ...]:
        """Return the ranges that keep an unindexed target a matrix when it has one new row."""
        axes, extents = self._dimensions.get_axes(relation.name), self._model.shapes[relation.name]
        lengths = [self._data.lengths.get(d, (n, n))[1] for d, n in zip(axes, extents, strict=True)]
        if len(axes) < 2 or 1 not in lengths or tuple(lengths) == extents:
            return ()
        first = tree.Number(1.0, relation.position)
        return tuple(_build_call(":", first, replace(first, value=length)) for length in lengths)

    def _rewrite(self, expression: tree.Expression, context: Context) -> tree.Expression:
        if isinstance(expression, tree.Number):
            return expression
        if isinstance(expression, tree.Reference):
            reference = self._rewrite_reference(expression, context)
            if context.limits and (limit := context.limits.get(format_expression(expression))):
                return _build_call("min", reference, tree.Number(limit, reference.position))
            return reference
        if not is_elementwise(expression):
            return self._rewrite_array_call(expression, context)
        calls, first = list[tree.Call](), expression  # a long sum must not recurse once per term
        while isinstance(first.arguments[0], tree.Call) and is_elementwise(first.arguments[0]):
            calls.append(first)
            first = first.arguments[0]
        result = self._rewrite_arguments(first, context)
        for call in reversed(calls):
            others = (self._rewrite(argument, context) for argument in call.arguments[1:])
            result = replace(call, arguments=(result, *others))
        return result

    def _rewrite_arguments(self, call: tree.Call, context: Context) -> tree.Call:
        return replace(call, arguments=tuple(self._rewrite(x, context) for x in call.arguments))

    def _rewrite_array_call(self, call: tree.Call, context: Context) -> tree.Expression:
        if context.is_fitted or call.name in ("_ode", "_piecewise"):  # these summarise no rows
            return self._rewrite_arguments(call, context)
        name, shape = get_function_name(call), self._dimensions.get_shape(call)
        fitted = replace(context, is_fitted=True)
        if name in (":", "rep"):
            size = fitted if context.reduced.intersection(shape) else replace(context, is_size=True)
            first = self._rewrite(call.arguments[0], size if name == ":" else context)
            last = self._rewrite(call.arguments[1], size)
            last = last if size is fitted else self._resize_literal(last, shape[0])
            return replace(call, arguments=(first, last))
        if context.is_size:
            return self._rewrite_size_call(call, context)
        dimensions = {axis for x in call.arguments for axis in self._dimensions.get_shape(x)}
        dimensions = {
            d for d in dimensions - context.reduced if self._classifier.is_frozen(d, context)
        }
        if name in ("rank", "rank.average") and dimensions:
            return self._rewrite_rank(call, context, dimensions)
        if name == "%*%" and dimensions.intersection(shape):
            self._check_matrix_product(call, dimensions)
        dimensions -= set(shape)
        if name == "c" or not dimensions:
            return self._rewrite_arguments(call, context)
        return self._rewrite_reduction(call, context, dimensions)

    def _check_matrix_product(self, call: tree.Call, dimensions: set[Dimension]) -> None:
        """Raise `ModelError` if the data product `call` sums over the rows that it also returns."""
        left, right = map(self._dimensions.get_shape, call.arguments)
        if not (left and right and left[-1] in dimensions & {*left[:-1], *right[1:]}):
            return
        square = call.arguments[0 if left[-1] in left[:-1] else 1]
        is_random = find_names([call]) & self._model.random_names
        if not is_random and self._classifier.compares_new_values(find_names([square])):
            raise ModelError(
                f"`{format_expression(call)}` does not say which of its rows are the new ones",
                call.position,
                "Write it as a loop over the rows, or take the product over the rows first, as in "
                "`X %*% (t(X) %*% x)`.",
            )

    def _rewrite_size_call(self, call: tree.Call, context: Context) -> tree.Expression:
        """Rewrite a size such as `max(group)`, which must cover fitted and new groups alike."""
        unknown = self._model.responses - self._data.supplied.keys()
        if unknown & find_names([call], values_only=True):
            return self._rewrite(call, replace(context, is_fitted=True))
        result = self._rewrite_arguments(call, context)
        domain = self._dimensions.find_domain(call, context.loops)
        is_group_count = call.name == "max" and domain in self._model.group_dimensions
        if is_group_count and not find_counters(call, context.loops):
            return _build_call("max", result, self._rewrite(call, replace(context, is_fitted=True)))
        return result

    def _rewrite_reduction(
        self, call: tree.Call, context: Context, dimensions: set[Dimension]
    ) -> tree.Expression:
        """Rewrite `call`, which reduces the changed `dimensions`."""
        is_random = bool(find_names([call], values_only=True) & self._model.random_names)
        if is_random:  # a normalising sum belongs to the node whose categories it runs over
            dimensions = dimensions - self._dimensions.event_dimensions
        frozen = replace(context, reduced=context.reduced | dimensions)
        selector = self._classifier.find_unit_selector(call, context, dimensions)
        if selector and dimensions:
            # A summary for each group is the fitted one, except for the groups that are new.
            limit = self._data.lengths[self._dimensions.find_domain(selector, context.loops)][0]
            frozen = replace(frozen, limits={**context.limits, format_expression(selector): limit})
            is_old = _build_call(
                "<=", self._rewrite(selector, context), tree.Number(limit, call.position)
            )
            branches = (self._rewrite_arguments(call, branch) for branch in (frozen, context))
            return _build_call("ifelse", is_old, *branches)
        for reference in (x for argument in call.arguments for x in _find_aligned(argument)):
            if self._classifier.is_new_row(reference, frozen, is_random):
                dimensions = dimensions - set(self._dimensions.get_shape(reference))
        return self._rewrite_arguments(call, replace(context, reduced=context.reduced | dimensions))

    def _rewrite_rank(
        self, call: tree.Call, context: Context, dimensions: set[Dimension]
    ) -> tree.Expression:
        """Return the rank that each new value has among the fitted values."""
        position, name = call.position, f"(rank {sum(map(len, self._blocks))})"
        if find_counters(call, context.loops) or len(call.arguments) > 1:
            cause = f"`{format_expression(call)}` cannot be computed for new rows inside a loop"
            raise ModelError(cause, position, "Rank one vector outside the loop.")
        new = self._rewrite(call.arguments[0], context)
        fitted = self._rewrite(call.arguments[0], replace(context, is_fitted=True))
        counter = tree.Reference("(k)", None, position)
        value = tree.Reference(f"{name} values", (counter,), position)
        below, equal = (_build_call("sum", _build_call(op, fitted, value)) for op in ("<", "=="))
        offset: tree.Expression = tree.Number(1.0, position)
        if get_function_name(call) == "rank.average":
            offset = _build_call("/", _build_call("+", equal, offset), tree.Number(2.0, position))
        values = replace(value, indices=None)
        loop = _build_loop(counter.name, _build_call("length", values))
        rank = tree.Deterministic(replace(value, name=name), _build_call("+", below, offset))
        block = self._blocks[context.relation not in self._model.data_relations]
        block += [Relation(0, tree.Deterministic(values, new), ()), Relation(0, rank, (loop,))]
        return tree.Reference(name, None, position)

    def _rewrite_reference(self, reference: tree.Reference, context: Context) -> tree.Reference:
        name, model = reference.name, self._model
        if name in context.loops or name not in model.arrays:
            return reference
        fitted, new = self._classifier.split_axes(reference, context)
        is_random = name in model.random_names
        if name not in model.likelihood_names and name in self._data.supplied:
            fitted = {}  # the fit computed nothing from it
        elif self._classifier.is_new_row(reference, context, is_random):
            fitted = {}
        if context.is_fitted or self._classifier.is_fitted_size(name, context, new):
            name = self._add_fitted_copy(name, reference.position)
        elif set(fitted.values()) & set(new.values()):
            name = self._add_mixed_copy(name, frozenset(fitted))
        elif fitted:
            name = self._add_fitted_copy(name, reference.position)
        indices = []
        for axis, index in enumerate(reference.indices or ()):
            is_fitted = context.is_fitted or axis in fitted
            if index and is_fitted and not context.is_fitted:
                # The fitted index may itself be looked up for a new row, as in `first[group[i]]`.
                counters = find_counters(index, context.loops)
                roots = [self._dimensions.find_root(context.loops[each]) for each in counters]
                is_per_row = fitted[axis] in roots or any(map(self._data.is_replaced, roots))
                is_fitted = not (is_per_row if is_range(index) else counters)
            inner = replace(context, is_fitted=is_fitted, is_size=axis in new)
            if is_range(index):
                inner = replace(inner, reduced=frozenset())
            indices.append(index and self._rewrite(index, inner))
        return tree.Reference(name, tuple(indices) or None, reference.position)

    def _add_mixed_copy(self, name: str, fitted_axes: frozenset[int]) -> str:
        """Define a copy of `name` that pairs new units with the fitted units of `fitted_axes`."""
        copy = f"{name} (fitted axes {sorted(fitted_axes)})"
        if copy not in self._mixed_copies:
            self._mixed_copies.add(copy)
            for relation in self._model.relations:
                if relation.name == name:
                    self._add_relation(relation, copy, fitted_axes)
        return copy

    def _add_fitted_copy(self, name: str, position: Position) -> str:
        """Define a copy of the fitted `name`, with a variable for each element that is random."""
        copy, refs = name + _FITTED_SUFFIX, self._model.arrays[name].refs
        if copy in self.fitted_copies:
            return copy
        self.fitted_copies[copy] = name
        self._extra_values[copy] = decode_constants(refs)
        random = Expr(self._model.graph.dag, refs[are_nodes(refs)])
        if random.refs.size:
            counter, indices = tree.Reference("(k)", None, position), []
            for axis, values in enumerate(np.nonzero(are_nodes(refs))):
                self._extra_values[f"{copy} {axis}"] = values.astype(np.float64) + 1
                indices.append(tree.Reference(f"{copy} {axis}", (counter,), position))
            # The distribution is never drawn from; it only gives the variables their type.
            lower_bounds = random.dag.get_bounds(random.refs)[0]
            is_count = (random.dag.are_integer(random.refs) & (lower_bounds >= 0)).all()
            arguments = (tree.Number(1.0, position),) if is_count else ()
            distribution = tree.Call("dpois" if is_count else "dflat", arguments, position)
            target = tree.Reference(copy, tuple(indices), position)
            loop = _build_loop(counter.name, tree.Number(random.refs.size, position))
            self._blocks[1].append(
                Relation(0, tree.Stochastic(target, distribution, None), (loop,))
            )
        return copy


def _find_aligned(expression: tree.Expression) -> list[tree.Reference]:
    """Return the references whose axes are axes of `expression`, not reduced within it."""
    references = []
    for operand in find_operands(expression):
        if isinstance(operand, tree.Reference):
            references.append(operand)
        elif isinstance(operand, tree.Call) and operand.name in ("t", "c"):
            references += [x for argument in operand.arguments for x in _find_aligned(argument)]
    return references


def _build_call(name: str, *arguments: tree.Expression) -> tree.Call:
    return tree.Call(name, arguments, arguments[0].position)


def _build_loop(counter: str, end: tree.Expression) -> tree.Loop:
    return tree.Loop(
        counter, _build_call(":", tree.Number(1.0, end.position), end), (), end.position
    )
