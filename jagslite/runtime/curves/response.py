"""Posterior draws of the expected value of a variable, along a grid of one covariate.

For a draw θ, the curve is E[y | x, w, u = E[u | θ], θ], where w holds the other covariates at
typical values and u the continuous random effects. Discrete latent nodes, such as the occupancy of
a site or the component of a mixture, are summed out. A prediction draws all latent nodes instead.
"""

import math
from collections.abc import Sequence

import numpy as np

from jagslite.errors import LimitError, UsageError
from jagslite.graph.arrays import NO_RELATION, Array
from jagslite.ir.expr import Expr
from jagslite.ir.refs import ABSENT, are_nodes, decode_constants, encode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import Distribution
from jagslite.results.run_protocols.plots import Curve, CurveRequest, CurveSet
from jagslite.runtime.curves.covariates import Covariate, CovariateTable, RowWalker
from jagslite.runtime.curves.means import build_mean, build_probability, find_finite_support
from jagslite.runtime.curves.observations import Observations, find_observations
from jagslite.runtime.curves.rows import Access, Definition, RowEvaluator, find_definitions
from jagslite.runtime.curves.scenarios import Scenarios
from jagslite.runtime.evaluation.draw_evaluation import Posterior, evaluate_draws, find_inputs
from jagslite.runtime.evaluation.fitted_model import FittedModel

_MAX_DRAW_COUNT = 4000
_MIN_DRAW_COUNT = 500
_MAX_VALUE_COUNT = 4_000_000  # above which the draws are thinned, down to `_MIN_DRAW_COUNT`
_MAX_JOINT_STATE_COUNT = 1024
_MAX_CATEGORY_COUNT = 20


def compute_curves(model: FittedModel, posterior: Posterior, request: CurveRequest) -> CurveSet:
    """Return the curve of each group. `Fit.plot` documents the fields of `request`."""
    input_names = {request.x, *filter(None, [request.group_by]), *request.at}
    target = _select_target(model, request.name)
    observations = find_observations(model, target, input_names)
    target = target.take(observations.rows)._replace(rows=np.arange(len(observations.rows)))
    table = CovariateTable(model, input_names | ({target.array.name} & model.responses), target)
    scenarios = Scenarios(table, request)
    builders = [
        _ResponseBuilder(table, scenarios, observations, is_predictive)
        for is_predictive in [False, True][: 1 + request.predictive]
    ]
    refs = np.concatenate([builder.build_response() for builder in builders])
    values = _evaluate_nodes(Expr(model.graph.dag, refs), posterior)
    x, group = scenarios.x, scenarios.group
    draws, *predictions = np.split(values, len(builders), axis=1)
    if not np.isfinite(draws).any():
        raise UsageError(
            f"`{request.name}` is undefined at the typical values of its covariates",
            fix="Choose other values with `at`.",
        )
    curves, grid = [], scenarios.values[x]
    levels = scenarios.values[group] if group else np.zeros(len(grid))
    for level in np.unique(levels).tolist():
        is_point = levels == level
        is_observed = np.isfinite(x.values + observations.values) & scenarios.is_selected
        is_observed &= group.values == level if group else True
        curves.append(
            Curve(
                group.format_value(level) if group else "",
                grid[is_point],
                draws[:, is_point],
                predictions[0][:, is_point] if predictions else None,
                x.values[is_observed],
                observations.values[is_observed],
            )
        )
    conditions = [
        f"{name} = {value}"
        for name, value in scenarios.conditions.items()
        if request.predictive or name != observations.size_name
    ]
    conditions += [f"{name} at its mean" for name in builders[0].mean_names]
    label = request.name + f" / {observations.size_name}" * observations.is_proportion
    return CurveSet(curves, label, _label_categories(x, model), conditions)


def _label_categories(x: Covariate, model: FittedModel) -> Sequence[str] | None:
    """Return the labels of `x` if it is text, or only an index of a few groups."""
    if x.labels and (not x.has_numeric_codes or len(x.labels) <= _MAX_CATEGORY_COUNT):
        return x.labels
    is_index = x.is_categorical and not x.is_operand and x.name in model.arrays
    count = np.nanmax(x.values)
    if is_index and np.nanmin(x.values) >= 1 and count <= _MAX_CATEGORY_COUNT:
        return [str(code) for code in range(1, int(count) + 1)]
    return None


def _select_target(model: FittedModel, name: str) -> Access:
    """Return the elements of `name` that a relation defines, each as a row."""
    array, subset = model.graph.select_elements(name)
    elements = subset.get_flat_indices().ravel()
    if array.relation is None:
        raise UsageError(f"`{name}` is data that no relation defines, so it has no curve")
    elements = elements[array.relation[elements] != NO_RELATION]
    if len(elements) < 2:
        raise UsageError(
            f"a curve needs a variable with an element for each value of `x`, and `{name}` has "
            f"{len(elements)}"
        )
    return Access(array, tuple(range(array.refs.ndim)), elements, np.arange(len(elements)))


def _evaluate_nodes(x: Expr, posterior: Posterior) -> Floats:
    """Return `x` as (draw, element), at evenly spaced draws of every chain."""
    if not x.is_symbolic.any():
        return x.values[None]
    variables = find_inputs(x)
    draws = posterior.read_draws(variables)
    count = min(max(_MAX_VALUE_COUNT // x.refs.size, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT)
    step = math.ceil(draws.shape[0] * draws.shape[1] / count)
    return evaluate_draws(x, variables, draws[:, ::step], posterior.keys).reshape(-1, x.refs.size)


class _ResponseBuilder(RowWalker):
    """Builds the expected response in each scenario or, if `is_predictive`, a draw of it."""

    def __init__(
        self,
        table: CovariateTable,
        scenarios: Scenarios,
        observations: Observations,
        is_predictive: bool,
    ) -> None:
        super().__init__(table.model, table.data_names, len(scenarios.templates))
        self._table, self._scenarios, self._observations = table, scenarios, observations
        self._dag, self._is_predictive = table.model.graph.dag, is_predictive
        self._latent_refs: dict[tuple[str, int, int], int] = {}  # by name, row and element
        self._vectors: dict[tuple[str, int], Ints] = {}  # multivariate draws, by name and row
        # Batches of discrete variables, with their rows, support and distribution, parents first.
        self._summands: list[tuple[Ints, Ints, range, Distribution]] = []
        self.mean_names: dict[str, None] = {}  # an ordered set of the random effects

    def build_response(self) -> Ints:
        target = self._table.target.take(self._scenarios.templates)
        target = target._replace(rows=np.arange(self.row_count))
        name = target.array.name
        if self._is_predictive and name not in self.model.stochastic_names:
            raise UsageError(f"`predictive=True` needs a variable that `~` defines, not `{name}`")
        if name in self._scenarios.retained_names and name not in self.data_names:
            return target.get_fitted_refs()
        return self._sum_out_states(self._expand_definitions(target, is_response=True))

    def _read_refs(self, access: Access) -> Ints:
        name = access.array.name
        if name in self.data_names:
            return self._read_typical_values(access)
        if name in self._scenarios.retained_names:
            return access.get_fitted_refs()
        if self.is_lagged(access):
            return self._read_typical_values(access)
        if name not in self.model.stochastic_names:
            return self._expand_definitions(access)
        # A latent node that a row reads twice must have one value.
        pairs = zip(access.rows.tolist(), access.elements.tolist(), strict=True)
        keys = [(name, *pair) for pair in pairs]
        new = {key: position for position, key in enumerate(keys) if key not in self._latent_refs}
        if new:
            refs = self._expand_definitions(access.take(np.array(list(new.values()))))
            self._latent_refs.update(zip(new, refs.tolist(), strict=True))
        return np.array([self._latent_refs[key] for key in keys])

    def _read_typical_values(self, access: Access) -> Ints:
        """Return the values of covariates, or the average of other nodes over the fitted rows."""
        refs = access.get_fitted_refs()
        for key, positions in access.split_columns():
            if covariate := self._table.covariates.get(key):
                values = self._scenarios.values[covariate][access.rows[positions]]
                is_known = ~np.isnan(values)  # otherwise the template's value, which may be latent
                refs[positions[is_known]] = encode_constants(values[is_known])
            elif key in self._table.elements:
                refs[positions] = self._build_average(access.array, self._table.elements[key])
        return refs

    def _build_average(self, array: Array, elements: Ints) -> Ints:
        self.mean_names[array.name] = None
        refs = array.refs.reshape(-1)[np.unique(elements[elements >= 0])]
        refs = refs[are_nodes(refs) | ~np.isnan(decode_constants(refs))]
        return Expr(self._dag, refs[None]).dot(1 / len(refs)).refs

    def _expand_definitions(self, access: Access, is_response: bool = False) -> Ints:
        """Return `access` computed from its parents, with each `~` replaced by a mean or a draw."""
        refs = access.get_fitted_refs()
        with self.enter_variable(access):
            for definition in find_definitions(self.model, access):
                expanded = self._expand_definition(definition, is_response)
                if (expanded == ABSENT).any():
                    if is_response:
                        raise self._build_formula_error(access.array.name)
                    expanded = self._read_typical_values(access.take(definition.positions))
                refs[definition.positions] = expanded
        return refs

    def _expand_definition(self, definition: Definition, is_response: bool) -> Ints:
        """Return the ref of each element, which is `ABSENT` if it has no formula."""
        evaluator = RowEvaluator(self.model, definition.row_counters, self._read_refs)
        name, spec = definition.relation.name, definition.relation.distribution_spec
        refs = np.full(len(definition.space), ABSENT)
        if spec and not is_response and not spec.discrete:
            self.mean_names[name] = None
        if spec and self._is_predictive and not definition.spans_rows and spec.rank == 1:
            for positions, distribution in evaluator.build_distributions(definition):
                refs[positions] = self._draw_components(definition, positions, distribution)
        elif definition.formula and not (spec and self._is_predictive and is_response):
            return evaluator.evaluate_formula(definition)
        elif definition.is_univariate:
            for positions, distribution in evaluator.build_distributions(definition):
                rows = definition.space.iterations[positions]
                if (value := self._build_value(distribution, rows, is_response)) is not None:
                    refs[positions] = value.refs
        return refs

    def _draw_components(
        self, definition: Definition, positions: Ints, distribution: Distribution
    ) -> Ints:
        """Draw a new vector for each row, or reuse the one that an earlier read of it drew."""
        name, rows = definition.relation.name, definition.space.iterations[positions].tolist()
        draws = distribution.draw(len(rows)).refs
        vectors = [self._vectors.setdefault((name, k), x) for k, x in zip(rows, draws, strict=True)]
        return np.array(vectors)[np.arange(len(rows)), definition.offsets[positions]]

    def _build_value(
        self, distribution: Distribution, rows: Ints, is_response: bool
    ) -> Expr | None:
        spec = distribution.spec
        if self._is_predictive:
            # Rows that share a random stream give a smooth band. Nodes of one row must not.
            stream_count = 1 if len(np.unique(rows)) == len(rows) else len(rows)
            value = distribution.draw(stream_count) if spec.can_draw else None
        elif (
            not is_response
            and spec.name not in ("dbin", "dbetabin")  # a count enters through its mean
            and (support := find_finite_support(distribution))
        ):
            variables = self._dag.add_variables(len(rows), support[0], support[-1], True)
            self._summands.append((variables, rows, support, distribution))
            return Expr(self._dag, variables)
        else:
            value = build_mean(distribution)
        if value is not None and is_response and self._observations.is_proportion:
            return value / distribution.arguments[-1]
        return value

    def _sum_out_states(self, refs: Ints) -> Ints:
        """Return the expectation of `refs` over the discrete variables, children first."""
        response, state_count = Expr(self._dag, refs), 1
        for variables, rows, support, distribution in reversed(self._summands):
            # Each pass sums out one variable of each row.
            order = np.argsort(rows, kind="stable")
            ranks = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
            for rank in range(ranks.max() + 1):
                batch = order[ranks == rank]
                if not self._dag.mark_ancestors(response.refs)[variables[batch]].any():
                    continue
                if (state_count := state_count * len(support)) > _MAX_JOINT_STATE_COUNT:
                    raise LimitError(
                        f"a curve would sum over more than {_MAX_JOINT_STATE_COUNT:,} joint states "
                        "of discrete latent nodes"
                    )
                roots, total = response.refs[rows[batch]], response.wrap_operand(np.zeros(1))
                for state in support:
                    constants = encode_constants(np.full(len(batch), float(state)))
                    value = Expr(
                        self._dag, self._dag.substitute(roots, variables[batch], constants)
                    )
                    total = total + build_probability(distribution.take(batch), state) * value
                response.refs[rows[batch]] = total.refs
        return response.refs

    def _build_formula_error(self, name: str) -> UsageError:
        subject = "draws" if self._is_predictive else "expected value"
        return UsageError(
            f"the {subject} of one element of `{name}` cannot be computed",
            fix="Plot a deterministic node, such as a parameter of its distribution.",
        )
