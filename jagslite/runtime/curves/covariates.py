"""The table of the covariates and the latent nodes that each row of a variable reads."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from jagslite.data import Dataset
from jagslite.errors import UsageError, format_suggestion
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import tree
from jagslite.runtime.curves.rows import Access, ColumnKey, RowEvaluator, find_definitions
from jagslite.runtime.evaluation.dependencies import Dependencies, find_names, is_stochastic
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.grouping import resolve_grouping

_CENTERING_TOLERANCE = 1e-12  # a smaller relative mean is the rounding error of centring
_COMPARISONS = frozenset(["equals", "==", "!="])
_SIZED_DISTRIBUTIONS = frozenset(["dbin", "dbetabin"])


@dataclass(eq=False)
class Covariate:
    """A data column or a loop counter, with its value in each row, or NaN."""

    name: str
    values: Floats
    mean: float  # over its own elements, which several rows may read
    is_categorical: bool
    labels: tuple[str, ...] | None = None  # of the values 1, 2, ...
    is_operand: bool = False  # a formula uses it other than as an index
    has_numeric_codes: bool = False  # the data hold numbers, whose labels come from an axis

    def format_value(self, value: float) -> str:
        if self.labels:
            return self.labels[int(value) - 1]
        return f"{value:.0f}" if value.is_integer() else f"{value:.4g}"


class RowWalker:
    """Follows the references of `row_count` rows through the relations of `model`.

    The variables in `input_names` count as data even if a relation computes them from data.
    """

    def __init__(self, model: FittedModel, input_names: Collection[str], row_count: int) -> None:
        self.model, self.row_count = model, row_count
        self._active: dict[str, dict[int, Ints]] = {}  # each row's index along each row axis
        discrete_latent_names = {
            factor.array.name
            for factor in model.graph.factors
            if factor.distribution.spec.discrete and factor.x.is_symbolic.any()
        }
        self.data_names = {
            name
            for name, array in model.arrays.items()
            if name in input_names
            or array.relation is None
            or (array.data is not None and name not in discrete_latent_names)
        }

    def is_lagged(self, access: Access) -> bool:
        """Return whether `access` reads another row of a variable that is being defined."""
        active, indices = self._active.get(access.array.name, {}), access.get_indices()
        return any(
            (active[axis][access.rows] != indices[axis]).any()
            for axis in access.row_axes
            if axis in active
        )

    @contextmanager
    def enter_variable(self, access: Access) -> Iterator[None]:
        """Mark the elements of `access` as being defined."""
        name, indices = access.array.name, access.get_indices()
        outer = self._active.get(name, {})
        self._active[name] = {axis: np.full(self.row_count, -1) for axis in access.row_axes}
        for axis in access.row_axes:
            self._active[name][axis][access.rows] = indices[axis]
        try:
            yield
        finally:
            self._active[name] = outer


class CovariateTable(RowWalker):
    """What the elements of `target` read, directly or through other relations.

    Attributes
    ----------
    covariates : dict
        The data columns, and the indices of `target`.
    elements : dict
        For each column of any variable that is read, the flat index that each row reads, or -1.
    serial_names, joint_names : set of str
        The variables whose rows depend on other rows: through a lag, or within one node.
    """

    def __init__(self, model: FittedModel, input_names: Collection[str], target: Access) -> None:
        super().__init__(model, input_names, len(target.rows))
        self.target = target
        self.elements: dict[ColumnKey, Ints] = {}
        self.serial_names: set[str] = set()
        self.joint_names: set[str] = set()
        self._visit_definitions(target)
        self._operand_names, self._categorical_names = _classify_names(model, target.array.name)
        self.covariates = {
            key: self._build_covariate(key, elements)
            for key, elements in self.elements.items()
            if key[0] in self.data_names
        }
        self._add_target_indices()

    def _visit_definitions(self, access: Access) -> None:
        with self.enter_variable(access):
            for definition in find_definitions(self.model, access):
                evaluator = RowEvaluator(self.model, definition.row_counters, self._record_access)
                if definition.formula:
                    evaluator.evaluate_formula(definition)
                elif definition.is_univariate:
                    list(evaluator.build_distributions(definition))
                is_joint = is_stochastic(definition.relation) or not definition.formula
                if definition.spans_rows and is_joint:
                    self.joint_names.add(access.array.name)

    def _record_access(self, access: Access) -> Ints:
        for key, positions in access.split_columns():
            elements = self.elements.setdefault(key, np.full(self.row_count, -1))
            positions = positions[elements[access.rows[positions]] < 0]
            elements[access.rows[positions]] = access.elements[positions]
        if access.array.name not in self.data_names:
            if self.is_lagged(access):
                self.serial_names.add(access.array.name)
            else:
                self._visit_definitions(access)
        return access.get_fitted_refs()

    def _build_covariate(self, key: ColumnKey, elements: Ints) -> Covariate:
        name, data = key[0], self.model.data
        refs = self.model.arrays[name].refs.reshape(-1)
        values = np.where((elements < 0) | are_nodes(refs[elements]), np.nan, 0.0)
        values += decode_constants(refs[elements])
        known = values[np.unique(elements, return_index=True)[1]]
        known = known[np.isfinite(known)]
        mean = float(known.mean()) if len(known) else np.nan
        if abs(mean) < _CENTERING_TOLERANCE * np.abs(known).max(initial=0):
            mean = 0.0
        is_code = name in self._categorical_names and bool((known == known.round()).all())
        is_operand = name in self._operand_names
        index_labels = None if is_operand else self.model.find_index_labels(name)
        return Covariate(
            self._format_column(key),
            values,
            mean,
            is_code or name in data.labels or len(np.unique(known)) <= 2,
            data.labels.get(name) or index_labels,
            is_operand,
            name not in data.labels,
        )

    def _format_column(self, key: ColumnKey) -> str:
        name, indices = key
        column_names = self.model.data.column_names.get(name)
        if column_names and indices[-1] is not None and set(indices[:-1]) == {None}:
            return column_names[indices[-1]]
        subscripts = ",".join("" if index is None else str(index + 1) for index in indices)
        return f"{name}[{subscripts}]" if subscripts.strip(",") else name

    def _add_target_indices(self) -> None:
        """Add the index of `target` along each axis, named after its loop counter."""
        array = self.target.array
        relations = [r for r in self.model.graph.relations if r.name == array.name]
        subscripts = max(relations, key=lambda r: len(r.loops)).statement.target.indices or ()
        axis_labels = self.model.find_axis_labels(array.name)
        for axis, index in enumerate(self.target.get_indices()):
            subscript = subscripts[axis] if subscripts else None
            name = subscript.name if isinstance(subscript, tree.Reference) else f"index {axis + 1}"
            is_operand, labels = name in self._operand_names, axis_labels[axis]
            if is_operand or len(labels or ()) <= index.max():
                labels = None
            self.covariates["", (axis,)] = Covariate(
                name, np.asarray(index + 1, float), np.nan, True, labels, is_operand, True
            )

    def find_covariate(self, argument: str, text: str) -> Covariate:
        """Return the covariate that `text` names, as the value of the option `argument`."""
        name, model = re.sub(r"\s+", "", text), self.model
        columns = {key: x for key, x in self.covariates.items() if key[0]}
        for (variable, indices), covariate in columns.items():
            subscripts = ",".join("" if index is None else str(index + 1) for index in indices)
            if text == covariate.name or name == f"{variable}[{subscripts}]":
                break
        else:
            parts = [x.name for key, x in columns.items() if key[0] == name]
            if parts:
                raise UsageError(
                    f"`{argument}={text!r}` has several columns",
                    fix=f"Name one of them: {', '.join(parts[:10])}.",
                )
            covariate = self.covariates[text, ()] = self._align_unread_column(argument, text)
        if np.isnan(covariate.values).all():
            cause = "is not data" if text in model.random_names else "has no values"
            raise UsageError(f"`{argument}={text!r}` {cause}")
        return covariate

    def _align_unread_column(self, argument: str, name: str) -> Covariate:
        """Return a loop counter, or a data column that the rows do not read, for each row."""
        model, target = self.model, self.target
        counters = {loop.counter for r in model.graph.relations for loop in r.loops}
        known_names = {*counters, *model.data.values, *(x.name for x in self.covariates.values())}
        labels, data = model.data.labels.get(name), _find_data_column(model.data, name)
        mask = np.zeros(target.array.refs.shape, bool)
        mask.reshape(-1)[target.elements] = True
        try:
            grouping = resolve_grouping(model, name, {target.array.name: mask})
        except UsageError:
            values = self._align_by_shape(data)
        else:
            codes = grouping.indices[target.array.name].reshape(-1)[target.elements]
            if labels or not all(re.fullmatch(r"[-+.\de]+", x) for x in grouping.labels):
                labels, levels = grouping.labels, np.arange(1.0, len(grouping.labels) + 1)
            else:
                levels = np.array(grouping.labels, float)
            values = np.append(levels, np.nan)[codes]
        if values is None:
            is_known = name in known_names or name in model.arrays
            choices = ", ".join(x.name for x in list(self.covariates.values())[:10])
            raise UsageError(
                f"`{argument}={name!r}` is not a data column or a loop counter with one value for "
                f"each element of `{target.array.name}`",
                fix=(not is_known and format_suggestion(name, known_names))
                or f"Choose from {choices}.",
            )
        is_categorical = bool(labels) or name in counters or len(np.unique(values)) <= 2
        return Covariate(name, values, float(np.nanmean(values)), is_categorical, labels)

    def _align_by_shape(self, data: Floats | None) -> Floats | None:
        """Return `data` at the elements that the rows read from a variable of the same shape."""
        target = self.target
        target_key = target.array.name, (None,) * len(target.row_axes)
        for (name, fixed), elements in [(target_key, target.elements), *self.elements.items()]:
            shape = self.model.shapes[name]
            axes = [axis for axis, index in enumerate(fixed) if index is None]
            if data is not None and data.shape == tuple(shape[axis] for axis in axes):
                indices = np.unravel_index(np.maximum(elements, 0), shape)
                return np.where(elements < 0, np.nan, data[tuple(indices[axis] for axis in axes)])
        return None


def _find_data_column(data: Dataset, text: str) -> Floats | None:
    """Return the array or the matrix column that `text` names, as in `X[,2]` or by its header."""
    if text in data.values:
        return data.values[text]
    for name, column_names in data.column_names.items():
        if text in column_names:
            return data.values[name][..., column_names.index(text)]
    if match := re.fullmatch(r"(.+)\[,(\d{1,9})\]", re.sub(r"\s+", "", text)):
        matrix, index = data.values.get(match[1], np.empty(0)), int(match[2]) - 1
        if matrix.ndim == 2 and 0 <= index < matrix.shape[1]:
            return matrix[:, index]
    return None


def _classify_names(model: FittedModel, target_name: str) -> tuple[set[str], set[str]]:
    """Return the names that are operands of formulas, and those whose values must be integers."""
    ancestors = model.value_dependencies.find_ancestors([target_name])
    relations = [r for r in model.graph.relations if r.name in ancestors]
    operands, codes = set[str](), set[str]()
    for relation in relations:
        stack, spec = relation.get_right_side(), relation.distribution_spec
        if spec and spec.name in _SIZED_DISTRIBUTIONS:
            codes |= find_names([stack[len(spec.parameters) - 1]])
        while stack:
            expression = stack.pop()
            if isinstance(expression, tree.Reference):
                operands.add(expression.name)
                codes |= find_names(filter(None, expression.indices or ()))
            elif isinstance(expression, tree.Call):
                stack += expression.arguments
                if expression.name in _COMPARISONS:
                    codes |= find_names(expression.arguments)
    formulas = Dependencies([r for r in relations if not is_stochastic(r)], values_only=True)
    return operands, formulas.find_ancestors(codes)
