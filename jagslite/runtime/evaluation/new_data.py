"""New data laid over the fitted data, and what that does to each dimension of the model."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from jagslite.data import Dataset
from jagslite.data.dataset import AxisLabels
from jagslite.errors import DataError, LimitError
from jagslite.graph.arrays import MAX_ELEMENTS, Relation, describe_shape
from jagslite.graph.build import build_graph
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats, Mask
from jagslite.language import tree
from jagslite.runtime.evaluation.dependencies import (
    Dependencies,
    build_pruned_tree,
    find_names,
    is_stochastic,
)
from jagslite.runtime.evaluation.dimensions import Dimension
from jagslite.runtime.evaluation.fitted_model import FittedModel

_MAX_SIZE_VECTOR_LENGTH = 32  # of a vector of sizes that is read by element, such as `n[1]`


class NewData:
    """The data of a prediction: `supplied` values over those of the fitted `model`.

    The values of the responses in `discarded_responses` are set aside.
    """

    def __init__(
        self,
        model: FittedModel,
        supplied: Mapping[str, Floats],
        discarded_responses: Collection[str] = (),
    ) -> None:
        self._model, self._dimensions = model, model.dimensions
        self.supplied = {name: self._reshape(name, values) for name, values in supplied.items()}
        self.values = {**model.data.values, **self.supplied}
        self.changed_names = {
            name
            for name, values in self.supplied.items()
            if values.shape != model.shapes[name]
            or not _are_close(values, decode_constants(model.arrays[name].refs)).all()
        }
        # A node belongs to a new unit if it has all the dimensions of one of these sets.
        self.new_units: set[frozenset[Dimension]] = set()
        # The indices of groups with new covariates, which the new data do not name as fitted ones.
        self.new_groups: dict[Dimension, set[int]] = defaultdict(set)
        self.changed_dimensions: set[Dimension] = set()
        self.lengths: dict[Dimension, tuple[int, int]] = {}  # fitted and new, where they differ
        self.resized_by: dict[Dimension, str] = {}  # the supplied array that sets the new length
        # Dimensions whose units may be the fitted ones or new ones, with the array that changed.
        self.ambiguous: dict[Dimension, str] = {}
        self.dropped_relations: set[Relation] = set()
        self._modified_names: set[str] = set()
        self._response_growth: dict[tuple[str, int], int] = {}

        changed = sorted(self.changed_names)
        for name in changed:
            self._record_lengths(name)
        for name in changed:
            self._add_groups(name)
        self._evaluate_range_ends()
        self.changed_dimensions |= self.lengths.keys()
        for name in changed:
            self._classify_units(name)
        for name in sorted(model.responses - self.supplied.keys()):
            self._update_response(name, name in discarded_responses)
        self.dropped_relations.update(
            relation
            for name in model.responses & self.supplied.keys()
            for relation in model.find_response_definitions(name)
        )

    def is_replaced(self, dimension: Dimension) -> bool:
        """Return whether no unit of `dimension` is known to be a fitted one."""
        is_resized = dimension in self.lengths and dimension in self.ambiguous
        return is_resized or frozenset([dimension]) in self.new_units

    def has_new_units(self, name: str) -> bool:
        """Return whether every element of the variable `name` belongs to a new unit."""
        axes = set(self._dimensions.get_axes(name))
        return any(units <= axes for units in self.new_units)

    def select_axis_labels(self) -> dict[str, AxisLabels]:
        """Return the labels of the fitted data, without those of the dimensions that changed."""
        return {
            name: tuple(
                None if dimension in self.changed_dimensions else labels
                for labels, dimension in zip(axes, self._dimensions.get_axes(name), strict=False)
            )
            for name, axes in self._model.data.axis_labels.items()
        }

    def check_covariates(self, required_names: Collection[str]) -> None:
        """Raise `DataError` if a required data array does not cover a resized dimension."""
        model = self._model
        for name in sorted(model.data.values.keys() - self.supplied.keys() - model.responses):
            if name not in required_names or name not in model.shapes:
                continue
            axes = self._dimensions.get_axes(name)
            for dimension, extent in zip(axes, model.shapes[name], strict=True):
                source = self.resized_by.get(dimension)
                if source and (self.is_replaced(dimension) or self._is_short(dimension, extent)):
                    raise DataError(
                        f"the new data give `{source}` a new length or new groups, "
                        f"but have no `{name}`",
                        fix=f"Give `{name}` for the new cases too.",
                    )

    def _is_short(self, dimension: Dimension, extent: int) -> bool:
        fitted_length, length = self.lengths[dimension]
        return fitted_length <= extent < length

    def _reshape(self, name: str, values: Floats) -> Floats:
        fitted_shape, values = self._model.shapes[name], np.atleast_1d(values)
        if not values.size:
            raise DataError(f"`{name}` is empty in the new data")
        if values.ndim == len(fitted_shape):
            return values
        if values.shape == fitted_shape[1:]:  # a single row
            return values[None]
        if math.prod(fitted_shape[1:]) == math.prod(values.shape[1:]) == 1:  # a single column
            return values.reshape(-1, *fitted_shape[1:])
        raise DataError(
            f"`{name}` is {describe_shape(values.shape)} in the new data, "
            f"but {describe_shape(fitted_shape)} in the fitted data"
        )

    def _find_resized_axes(self, name: str) -> list[tuple[Dimension, int, int]]:
        """Return the dimension, fitted extent and new extent of each resized axis of `name`."""
        axes, fitted_shape = self._dimensions.get_axes(name), self._model.shapes[name]
        triples = zip(axes, fitted_shape, self.supplied[name].shape, strict=True)
        return [triple for triple in triples if triple[1] != triple[2]]

    def _find_sizes(self, dimension: Dimension) -> list[tuple[str, int]]:
        """Return the name and flat index of each number in the data that counts `dimension`."""
        sizes = []
        for name in sorted(self._dimensions.size_names & self._model.data.values.keys()):
            count = self._model.data.values[name].size
            if count == 1 and self._dimensions.get_value_dimension(name) == dimension:
                sizes.append((name, 0))
            elif count <= _MAX_SIZE_VECTOR_LENGTH:
                sizes += [
                    (name, index)
                    for index in range(count)
                    if self._dimensions.get_value_dimension(name, (index + 1,)) == dimension
                ]
        return sizes

    def _set_size(self, name: str, index: int, value: int) -> None:
        self.values[name] = self.values[name].copy()
        self.values[name].reshape(-1)[index] = value
        self.changed_names.add(name)

    def _record_lengths(self, name: str) -> None:
        """Give each resized axis of `name` its new length, and update the sizes that count it."""
        model = self._model
        for dimension, fitted_length, length in self._find_resized_axes(name):
            for other, values in self.supplied.items():
                axes = zip(self._dimensions.get_axes(other), model.shapes[other], strict=True)
                for axis, pair in enumerate(axes):
                    if pair == (dimension, fitted_length) and values.shape[axis] != length:
                        raise DataError(f"in the new data, `{other}` and `{name}` differ in length")
            if dimension in self.lengths:
                continue
            self.lengths[dimension], self.resized_by[dimension] = (fitted_length, length), name
            sizes = self._find_sizes(dimension)
            if any(size in self.supplied for size, _ in sizes):
                continue
            axes_of_units = model.unit_dimensions.intersection(self._dimensions.get_axes(name))
            if axes_of_units and dimension not in axes_of_units and name in model.likelihood_names:
                self._check_no_parameters(name, dimension)
            matching = [
                (size, index)
                for size, index in sizes
                if model.data.values[size].flat[index] == fitted_length
            ]
            if sizes and not matching:
                cause = f"the new data give `{name}` a new length, but have no `{sizes[0][0]}`"
                raise DataError(cause)
            for size, index in matching:
                self._set_size(size, index, length)

    def _check_no_parameters(self, name: str, dimension: Dimension) -> None:
        """Raise `DataError` if the resized columns of `name` correspond to fitted parameters."""
        for parameter in sorted(self._model.unknown_names):
            if dimension in self._dimensions.get_axes(parameter):
                raise DataError(
                    f"`{name}` is {describe_shape(self.supplied[name].shape)} in the new data, but "
                    f"`{parameter}` was fitted to {describe_shape(self._model.shapes[name])}"
                )

    def _add_groups(self, name: str) -> None:
        """Lengthen the dimension that `name` indexes, if it has codes beyond the fitted units."""
        model, dimension = self._model, self._dimensions.get_value_dimension(name)
        values = self.supplied[name]
        if dimension in self.lengths and dimension not in model.group_dimensions:
            return
        largest = _get_maximum(values)
        if name in self._dimensions.size_names:
            fitted_largest = _get_maximum(decode_constants(model.arrays[name].refs))
            if model.shapes[name] != (1,) and largest != fitted_largest:  # ragged loops
                self.lengths.setdefault(dimension, (fitted_largest, largest))
            return
        extents = [
            extent
            for other in model.unknown_names
            for axis, extent in zip(
                self._dimensions.get_axes(other), model.shapes[other], strict=True
            )
            if axis == dimension
        ]
        if not extents or largest <= self.lengths.get(dimension, (0, max(extents)))[1]:
            return
        self.lengths[dimension], self.resized_by[dimension] = (max(extents), largest), name
        for size, index in self._find_sizes(dimension):
            if size not in self.supplied and self.values[size].flat[index] >= max(extents):
                self._set_size(size, index, largest)

    def _evaluate_range_ends(self) -> None:
        """Record the new length of each dimension whose ranges end at a supplied size."""
        model, sizes = self._model, self.changed_names & self._dimensions.size_names
        affected = model.dependencies.find_descendants(sizes & self.supplied.keys())
        axes = [
            axis
            for axis, ends in self._dimensions.range_ends.items()
            if self._dimensions.find_root(axis) not in self.lengths and affected & find_names(ends)
        ]
        if not axes:
            return
        probes = []
        for index, axis in enumerate(axes):
            ends = self._dimensions.range_ends[axis]
            target = tree.Reference(f"(end {index})", None, ends[0].position)
            value = tree.Call("max", tuple(ends), ends[0].position)
            probes.append(Relation(index, tree.Deterministic(target, value), ()))
        formulas = [relation for relation in model.graph.relations if not is_stochastic(relation)]
        names = [probe.name for probe in probes]
        probe_tree, _ = build_pruned_tree(
            model.tree.text, (), model.data_relations, [*formulas, *probes], names
        )
        graphs = [
            build_graph(probe_tree, replace(model.data, values=values), model.key)
            for values in (model.data.values, self.values)
        ]
        for name, axis in zip(names, axes, strict=True):
            fitted_end, end = (_get_maximum(decode_constants(g.arrays[name].refs)) for g in graphs)
            self._response_growth[axis] = end - fitted_end
            if end != fitted_end:
                dimension = self._dimensions.find_root(axis)
                self.lengths[dimension] = max(
                    self.lengths.get(dimension, (0, 0)), (fitted_end, end)
                )

    def _classify_units(self, name: str) -> None:
        """Decide from the changed array `name` whether the units of its dimensions are new."""
        model, resized = self._model, self._find_resized_axes(name)
        values, fitted = self.supplied[name], decode_constants(model.arrays[name].refs)
        overlap = tuple(slice(min(pair)) for pair in zip(values.shape, fitted.shape, strict=True))
        differs = ~_are_close(values[overlap], fitted[overlap])
        if name in model.responses:  # filling in or removing a value does not make a new case
            differs &= ~np.isnan(values[overlap] + fitted[overlap])
        elif not model.is_covariate(name):
            return
        if name in self._dimensions.size_names and not resized:
            return
        axes = self._dimensions.get_axes(name)
        units = model.unit_dimensions.intersection(axes)
        resized = [triple for triple in resized if triple[0] in units or not units]
        if differs.any():
            self._modified_names.add(name)
            if not resized:
                self.changed_dimensions |= units or set(axes)
                self._classify_modified_units(name, units, differs)
        named = model.group_dimensions | model.serial_dimensions | model.component_dimensions
        for dimension, fitted_length, length in resized:
            is_anonymous = dimension in model.response_dimensions - named
            if not differs.any() and (length > fitted_length or not is_anonymous):
                continue
            if is_anonymous:
                self.new_units.add(frozenset([dimension]))
            else:
                self.ambiguous[dimension] = name

    def _classify_modified_units(self, name: str, units: set[Dimension], differs: Mask) -> None:
        """Classify the `units` of the array `name`, which has new values where `differs`."""
        model = self._model
        if len(units) != 1:
            if units - model.group_dimensions - model.component_dimensions:
                self.new_units.add(frozenset(units))
            return
        (dimension,) = units
        index_names = self.supplied.keys() - self._dimensions.size_names
        is_named = dimension in map(self._dimensions.get_value_dimension, index_names)
        is_group = dimension in model.group_dimensions
        if (is_group and is_named) or dimension in model.component_dimensions:
            return
        is_joint = is_group and dimension in self._dimensions.event_dimensions
        if is_joint or dimension in model.serial_dimensions:
            self.ambiguous[dimension] = name
        elif is_group:
            axis = self._dimensions.get_axes(name).index(dimension)
            self.new_groups[dimension].update(np.nonzero(differs)[axis].tolist())
        else:
            self.new_units.add(frozenset(units))

    def _update_response(self, name: str, is_discarded: bool) -> None:
        """Resize the response `name`, and set its values aside unless they still apply."""
        model, axes = self._model, self._dimensions.get_axes(name)
        definitions = model.find_response_definitions(name)
        if definitions and not is_discarded:
            formulas = [relation for relation in model.relations if not is_stochastic(relation)]
            sources = Dependencies(formulas, values_only=True).find_ancestors([name])
            sources = {
                source
                for source in sources & model.data.values.keys()
                if self.changed_dimensions.intersection(self._dimensions.get_axes(source))
            }
            if sources and sources <= self.supplied.keys():
                return
        self.dropped_relations.update(definitions)
        values, is_modeled = model.get_response_values(name)
        is_downstream = name in model.value_dependencies.find_descendants(self._modified_names)
        is_outdated = is_downstream and bool(self.changed_dimensions.intersection(axes))
        if is_discarded or is_outdated or self.has_new_units(name):
            values[is_modeled] = np.nan
        for axis, dimension in enumerate(axes):
            if dimension in self.lengths:
                fitted_length, length = self.lengths[dimension]
                growth = self._response_growth.get((name, axis), length - fitted_length)
                values = _resize_axis(name, values, axis, max(values.shape[axis] + growth, 1))
                self.changed_names.add(name)
        self.values[name] = values

    def build_dataset(self, extra_values: Mapping[str, Floats]) -> Dataset:
        return Dataset({**self.values, **extra_values}, unreadable=self._model.data.unreadable)


def _get_maximum(values: Floats) -> int:
    return int(min(np.max(values, initial=0.0, where=~np.isnan(values)), np.iinfo(np.int32).max))


def _are_close(first: Floats, second: Floats) -> Mask:
    """Return where the arrays are equal, up to the rounding error of recomputing them."""
    return np.isclose(first, second, rtol=1e-14, atol=0, equal_nan=True)


def _resize_axis(name: str, values: Floats, axis: int, length: int) -> Floats:
    """Return `values` truncated or padded with NaN to `length` along `axis`."""
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    if math.prod(shape) > MAX_ELEMENTS:
        raise LimitError(f"`{name}` would have more than {MAX_ELEMENTS:,} elements")
    resized = np.full(shape, np.nan)
    overlap = (*[slice(None)] * axis, slice(min(length, values.shape[axis])))
    resized[overlap] = values[overlap]
    return resized
