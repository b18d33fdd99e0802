"""The observations that a curve is plotted over."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, tree
from jagslite.runtime.curves.means import MEAN_PARAMETERIZED_NAMES
from jagslite.runtime.curves.rows import Access
from jagslite.runtime.evaluation.dependencies import find_names
from jagslite.runtime.evaluation.fitted_model import FittedModel


class Observations(NamedTuple):
    rows: Ints  # the positions of the elements that the curve describes
    values: Floats  # for each of `rows`, or NaN
    size_name: str = ""  # of the binomial size that both the values and the curve are divided by

    @property
    def is_proportion(self) -> bool:
        return bool(self.size_name)


def find_observations(
    model: FittedModel, target: Access, input_names: Collection[str]
) -> Observations:
    """Return the data of `target`, or of the response whose mean or probability it is.

    Binomial counts become proportions if their sizes differ and are not among `input_names`.
    """
    array = target.array
    values, sizes = np.full((2, array.refs.size), np.nan)
    size_name, is_parameter = "", array.name not in model.stochastic_names
    for factor in model.graph.factors:
        if not (_has_mean(factor, target) if is_parameter else factor.array is array):
            continue
        values[factor.elements] = _decode_known(factor.x.refs)
        if factor.distribution.spec.name in ("dbin", "dbetabin"):
            sizes[factor.elements] = _decode_known(factor.distribution.arguments[-1].refs)
            size = factor.relation.get_right_side()[len(factor.distribution.arguments) - 1]
            if find_names([size]).isdisjoint(input_names):
                size_name = size.name if isinstance(size, tree.Reference) else "size"
            if is_parameter:
                values[factor.elements] /= sizes[factor.elements]
    values, sizes = values[target.elements], sizes[target.elements]
    if is_parameter or not size_name or not np.ptp(sizes) > 0:
        return Observations(target.rows, values)
    rows = np.flatnonzero(sizes > 0)
    return Observations(rows, values[rows] / sizes[rows], size_name)


def _decode_known(refs: Ints) -> Floats:
    return np.where(are_nodes(refs), np.nan, decode_constants(refs))


def _has_mean(factor: Factor, target: Access) -> bool:
    """Return whether each element of `target` is the mean of the same element of `factor`."""
    name, response = factor.distribution.spec.name, factor.relation.statement.target
    if name not in MEAN_PARAMETERIZED_NAMES | {"dbin"} or factor.x.is_symbolic.all():
        return False
    expected = tree.Reference(target.array.name, response.indices, response.position)
    return factor.array.refs.shape == target.array.refs.shape and format_expression(
        factor.relation.get_right_side()[0]
    ) == format_expression(expected)
