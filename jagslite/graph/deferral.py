"""Defers the nodes of the rows of a large regression until something reads them.

Sampling needs only the summary that `regressions` makes of the rows. A monitor of a row's mean, or
the log likelihood of each row, creates the same nodes as a small model has.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from jagslite.graph import arrays
from jagslite.graph.arrays import (
    Array,
    DeferredArray,
    Factor,
    IterationSpace,
    Relation,
    find_references,
)
from jagslite.graph.distributions import build_distribution, find_distribution_spec
from jagslite.graph.expressions import Evaluator, RaggedShapeError
from jagslite.graph.layout import Layout
from jagslite.graph.predictors import NotLinearError, Predictor, PredictorReader
from jagslite.graph.regressions import MIN_WIDE_COLUMN_COUNT, REGRESSION_FAMILIES, Regression
from jagslite.graph.variables import create_variables, narrow_to_support
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import NOT_A_NUMBER, encode_constants
from jagslite.ir.small_arrays import fill_array
from jagslite.jit.pointers import Floats, Int32s, Ints
from jagslite.language import tree
from jagslite.library import Distribution, DistributionSpec

_MAX_MISSING_FRACTION = 0.5  # of the responses


class _DeferredDistribution(Distribution):
    """An untruncated distribution whose parameters are built when they are first read."""

    def __init__(
        self, spec: DistributionSpec, dag: ExpressionGraph, build: Callable[[], Distribution]
    ) -> None:
        self.spec, self.dag, self._build = spec, dag, build
        self.lower = self.upper = None

    def __getattr__(self, name: str) -> object:
        if "_build" not in vars(self):
            raise AttributeError(name)
        with np.errstate(all="ignore"):
            vars(self).update(vars(self._build()))
        del self._build
        return getattr(self, name)


class Deferral:
    """`predictors` are those of the deferred `<-` arrays, and `regressions` the deferred `~`.

    It appends their factors to `factors`. Rows with a missing response are not deferred.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        layout: Layout,
        data: Mapping[str, Floats],
        factors: list[Factor],
    ) -> None:
        self._evaluator, self._scope, self._layout = evaluator, evaluator.scope, layout
        self._factors = factors
        self._wide_row_counts = {
            len(x)
            for x in data.values()
            if x.ndim == 2
            and x.size >= arrays.MIN_DEFERRED_SIZE
            and x.shape[1] >= MIN_WIDE_COLUMN_COUNT
            and len(x) > 1
        }
        self.predictors: dict[str, Predictor] = {}
        self.regressions: list[Regression] = []

    def defer_relation(self, relation: Relation, data: Floats | None) -> Array | None:
        """Return the array that `relation` alone defines, or None if its nodes are needed now."""
        space, statement = self._layout.get_iteration_space(relation.loops), relation.statement
        row_count = len(space) if relation.loops else self._count_vector_rows(relation)
        if (
            (row_count < arrays.MIN_DEFERRED_SIZE and row_count not in self._wide_row_counts)
            or len(relation.loops) > 1
            or relation.name in space.counters
            or self._layout.get_declared_shape(relation.name) not in (None, (row_count,))
        ):
            return None
        reader = PredictorReader(self._evaluator, space, row_count, self.predictors)
        with (
            np.errstate(all="ignore"),
            contextlib.suppress(NotLinearError, RaggedShapeError, RecursionError),
        ):
            if not reader.selects_rows(statement.target):
                return None
            if isinstance(statement, tree.Stochastic):
                return self._defer_response(relation, space, reader, data)
            if data is None and not reader.is_data(statement.value):
                predictor = reader.read_predictor(statement.value)
                if predictor.varies_by_row and not predictor.is_constant:
                    self.predictors[relation.name] = predictor
                    build_refs = functools.partial(self._build_refs, statement.value, space)
                    indices = _assign_targets(relation, space, row_count)
                    return DeferredArray(relation.name, (row_count,), build_refs, indices, None)
        return None

    def _count_vector_rows(self, relation: Relation) -> int:
        """Return the number of rows of the largest array that `relation` reads."""
        references = (
            reference
            for part in relation.get_right_side()
            for reference in find_references(part, values_only=True)
        )
        shapes = (self._scope.resolve_array(each).shape for each in references)
        return max(shapes, key=math.prod, default=(0,))[0]

    def _build_refs(self, expression: tree.Expression, space: IterationSpace) -> Ints:
        with np.errstate(all="ignore"):
            return self._evaluator.evaluate_expression(expression, space).refs.flatten()

    def _defer_response(
        self,
        relation: Relation,
        space: IterationSpace,
        reader: PredictorReader,
        data: Floats | None,
    ) -> Array | None:
        statement, spec = relation.statement, find_distribution_spec(relation)
        assert isinstance(statement, tree.Stochastic) and spec
        if data is None or data.shape != (len(space),) or not relation.loops:
            return None
        if spec not in REGRESSION_FAMILIES or statement.bounds:
            return None
        parameters = list(map(reader.read_predictor, statement.distribution.arguments))
        if (is_missing := np.isnan(data)).mean() > _MAX_MISSING_FRACTION:
            return None
        dag, refs, missing = self._scope.dag, encode_constants(data), np.flatnonzero(is_missing)
        observed, x, observed_parameters = space, refs.copy(), parameters
        if len(missing):
            observed = space.take(np.flatnonzero(~is_missing))
            x = refs[observed.iterations]
            observed_parameters = [each.take(observed.iterations) for each in parameters]
        distribution: Distribution = _DeferredDistribution(
            spec, dag, lambda: build_distribution(self._evaluator, relation, observed)[0]
        )
        array = Array(relation.name, refs, data=data)
        factor = Factor(relation, array, observed.iterations, Expr(dag, x), distribution)
        self.regressions.append(Regression.from_parameters(factor, observed_parameters))

        array.relation, relation.distribution_spec = (
            _assign_targets(relation, space, len(data)),
            spec,
        )
        self._evaluator.entirely_read_names.add(relation.name)
        self._factors.append(factor)
        if len(missing):
            refs[missing] = NOT_A_NUMBER
            create_variables(dag, array, relation, missing)
            distribution = Distribution(spec, [p.take(missing).build_rows(dag) for p in parameters])
            self._factors.append(
                Factor(relation, array, missing, Expr(dag, refs[missing]), distribution)
            )
            narrow_to_support(self._factors[-1], [])
        return array


def _assign_targets(relation: Relation, space: IterationSpace, row_count: int) -> Int32s:
    """Record that `relation` defines all rows of its array, and return `Array.relation`."""
    elements = space.iterations if relation.loops else np.arange(row_count)[None]
    relation.targets, relation.is_started = [(space, elements)], True
    relation_indices: Int32s = fill_array(row_count, relation.index, np.int32)
    return relation_indices
