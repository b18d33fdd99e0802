"""Choose the values of all covariates, and the role of each latent node, along a curve.

A scenario is one point of one group's curve. It is evaluated as a fitted row, its template, whose
covariates are replaced.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jagslite.errors import LimitError, UsageError, format_suggestion
from jagslite.graph.arrays import Relation
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.language import tree
from jagslite.results.run_protocols.plots import CurveRequest
from jagslite.runtime.curves.covariates import Covariate, CovariateTable
from jagslite.runtime.curves.derived_columns import find_derivations
from jagslite.runtime.evaluation.dependencies import find_names
from jagslite.runtime.evaluation.fitted_model import FittedModel

_GRID_SIZE = 101
_MAX_OBSERVED_GRID_SIZE = 500
_MAX_GROUP_COUNT = 100
_PRODUCTS = frozenset(["*", "/", "%*%", "inprod"])


class Scenarios:
    """The scenarios of `request`.

    Attributes
    ----------
    values : dict
        The value of each covariate in each scenario.
    templates : ndarray
        The row of each scenario.
    is_selected : ndarray
        Whether each row belongs to the groups that `at` selects.
    retained_names : set of str
        The variables that keep their posterior draws. Other latent variables are random effects.
    conditions : dict of str to str
        The formatted value of each covariate that is held constant.
    """

    def __init__(self, table: CovariateTable, request: CurveRequest) -> None:
        self._table, self._model = table, table.model
        self.x = x = table.find_covariate("x", request.x)
        self.group = group = (
            None if request.group_by is None else table.find_covariate("group_by", request.group_by)
        )
        given = {}
        for name, value in request.at.items():
            covariate = table.find_covariate("at", name)
            given[covariate] = _parse_value(covariate, value)
        if len({request.x, request.group_by, *request.at}) < len(given) + 2 or x in (group, *given):
            raise UsageError("`x`, `group_by` and `at` must name different covariates")
        self.is_selected: Mask = np.ones(table.row_count, bool)
        for covariate, value in given.items():
            if covariate.is_categorical and not covariate.is_operand:
                self.is_selected &= covariate.values == value
        fixed = [group, *given] if group else list(given)
        self._factors = [each for each in fixed if each is group or each.is_categorical]
        self._free = [each for each in table.covariates.values() if each not in (x, *fixed)]
        columns = [each for key, each in table.covariates.items() if key[0] and each in self._free]
        self._derivations = find_derivations(x, columns, fixed)
        self._free = [c for c in self._free if all(c is not d.column for d in self._derivations)]

        self._followers = self._find_followers()
        self._is_discrete = x.is_categorical or bool(self._followers)
        self.values = self._build_grid(request.x_values)
        count = len(self.values[x])
        self.values |= {covariate: np.full(count, value) for covariate, value in given.items()}
        self.retained_names, fixed_effects = self._classify_latent_variables()
        held = self._assign_free_covariates()
        self.templates = self._select_templates(held)
        for key, covariate in table.covariates.items():
            if key[0] in self._followers:
                self.values[covariate] = covariate.values[self.templates]
        for derivation in self._derivations:
            sources = (self.values[source] for source in derivation.sources)
            self.values[derivation.column] = derivation.function(*sources)
        self.conditions = {
            covariate.name: covariate.format_value(value)
            for covariate, value in (given | held).items()
            if covariate in given or _is_influential(covariate, fixed_effects)
        }

    def _find_followers(self) -> set[str]:
        """Return the variables that are known only at the observed x, such as a random walk."""
        table, x = self._table, self.x
        x_names = {
            key[0]
            for key, covariate in table.covariates.items()
            if covariate is x or any(covariate is each.column for each in self._derivations)
        }
        has_effect = any(key[0] in x_names for key in table.elements) or any(
            each.is_operand and each.name == x.name for each in table.covariates.values()
        )
        followers = set()
        for key, elements in [*table.elements.items(), ((table.target.array.name, ()), None)]:
            name = key[0]
            if name in table.joint_names and x_names & _find_covariance_inputs(self._model, name):
                followers.add(name)
            is_dependent = name in table.serial_names | table.joint_names
            if elements is not None and (is_dependent or not has_effect):
                indices = np.unravel_index(elements[elements >= 0], self._model.shapes[name])
                if any(_is_monotonic(index, x.values[elements >= 0]) for index in indices):
                    followers.add(name)
        if followers & table.serial_names and table.target.array.name in table.serial_names:
            followers.add(table.target.array.name)
        return followers

    def _build_grid(self, x_values: Floats | None) -> dict[Covariate, Floats]:
        """Return the values of x and of the group, sorted by group and then by x."""
        x, group = self.x, self.group
        groups = group.values if group else np.zeros(len(x.values))
        is_known = np.isfinite(x.values + groups)
        levels = np.unique(groups[is_known])
        if group and len(levels) > _MAX_GROUP_COUNT:
            raise LimitError(
                f"`group_by={group.name!r}` has {len(levels):,} values; the limit is "
                f"{_MAX_GROUP_COUNT}",
                fix="Select one of them with `at`.",
            )
        if self._is_discrete:
            if x_values is not None:
                raise UsageError(
                    f"`x_values` does not apply: the model is defined only at the observed values "
                    f"of `{x.name}`"
                )
            points = np.unique(x.values[is_known])
            is_shown = np.isin(x.values, points[:: -(-len(points) // _MAX_OBSERVED_GRID_SIZE)])
            pairs = np.unique([groups[is_known & is_shown], x.values[is_known & is_shown]], axis=1)
        else:
            if x_values is None:
                x_values = np.linspace(
                    x.values[is_known].min(), x.values[is_known].max(), _GRID_SIZE
                )
            pairs = np.array([np.repeat(levels, len(x_values)), np.tile(x_values, len(levels))])
        return {x: pairs[1], **({group: pairs[0]} if group else {})}

    def _list_determinants(self) -> list[Covariate]:
        """Return the covariates whose level fixes whatever is constant within their levels."""
        has_ties = len(np.unique(self.x.values)) < len(self.x.values)
        return [*self._factors, *[self.x] * (self._is_discrete and has_ties)]

    def _classify_latent_variables(self) -> tuple[set[str], list[Ints]]:
        """Return the retained variables, and the elements that each fixed effect gives each row."""
        table, model = self._table, self._model
        levels = [each.values for each in self._list_determinants()]
        codes = np.unique([np.zeros(table.row_count), *levels], axis=1, return_inverse=True)[1]
        retained, fixed_effects = self._followers - table.data_names, []
        for (name, _), elements in table.elements.items():
            if name in table.data_names or name not in model.stochastic_names or name in retained:
                continue
            values = np.where(elements < 0, np.nan, elements)
            if _is_function_of(values, codes.ravel()):
                retained.add(name)
            elif not _is_random_effect(model, name, elements):
                retained.add(name)
                fixed_effects.append(elements)
        return retained, fixed_effects

    def _assign_free_covariates(self) -> dict[Covariate, float]:
        """Set the covariates that no option names, and return those that have a typical value.

        That is the mean of a continuous covariate. Categorical ones take their modes in turn, each
        among the rows that remain, so that their combination occurs in the data.
        """
        held, categorical = {}, []
        is_candidate: Mask = np.ones(self._table.row_count, bool)
        for covariate in self._free:
            for factor in self._list_determinants():
                is_known = np.isfinite(covariate.values + factor.values)
                if is_known.any() and _is_function_of(covariate.values, factor.values):
                    levels, first = np.unique(factor.values[is_known], return_index=True)
                    positions = np.searchsorted(levels, self.values[factor]).clip(0, len(first) - 1)
                    self.values[covariate] = covariate.values[is_known][first[positions]]
                    break
            else:
                if covariate.is_categorical:
                    categorical.append(covariate)
                else:
                    held[covariate] = covariate.mean
        for covariate in sorted(categorical, key=lambda each: len(np.unique(each.values))):
            is_known = np.isfinite(covariate.values)
            rows = is_candidate & is_known if (is_candidate & is_known).any() else is_known
            levels, counts = np.unique(covariate.values[rows], return_counts=True)
            modes = levels[counts == counts.max(initial=0)]
            held[covariate] = float(modes[(len(modes) - 1) // 2]) if len(modes) else np.nan
            is_candidate = rows & (covariate.values == held[covariate])
        count = len(self.values[self.x])
        self.values |= {covariate: np.full(count, value) for covariate, value in held.items()}
        # Where some variable follows x, so do the indices of the rows, whose name is empty.
        names = self._followers and {"", *self._followers}
        followers = [x for key, x in self._table.covariates.items() if key[0] in names]
        return {covariate: value for covariate, value in held.items() if covariate not in followers}

    def _select_templates(self, held: Mapping[Covariate, float]) -> Ints:
        """Return the row that matches the most categorical values of each scenario."""
        scores = np.zeros(self._table.row_count)
        for covariate, value in held.items():
            scores += covariate.is_categorical * (covariate.values == value)
        keys = [*self._factors, *[self.x] * self._is_discrete]
        table = [np.zeros(len(self.values[self.x])), *(self.values[each] for each in keys)]
        combinations, inverse = np.unique(table, axis=1, return_inverse=True)
        templates = []
        for _, *values in combinations.T:
            matches = sum(key.values == value for key, value in zip(keys, values, strict=True))
            templates.append(np.argmax(scores + (len(held) + 1) * matches))
        return np.asarray(np.take(templates, inverse.ravel()))


def _parse_value(covariate: Covariate, value: float | str) -> float:
    """Return the number that `value`, an entry of the option `at`, gives to `covariate`."""
    subject = f"`at[{covariate.name!r}]`"
    if covariate.labels:
        label = value if isinstance(value, str) else f"{value:.15g}"
        if label in covariate.labels:
            return covariate.labels.index(label) + 1.0
        if isinstance(value, str) or not covariate.has_numeric_codes:
            raise UsageError(
                f"{subject} must be one of {', '.join(covariate.labels[:10])}, not {value!r}",
                fix=format_suggestion(label, covariate.labels),
            )
    if isinstance(value, str):
        raise UsageError(f"{subject} must be a number, not {value!r}")
    if covariate.is_categorical and value not in covariate.values:
        if not covariate.is_operand:
            raise UsageError(f"{subject} must be a value that occurs in the data, not {value!r}")
        covariate.is_categorical = False
    return float(value)


def _is_influential(covariate: Covariate, fixed_effects: Sequence[Ints]) -> bool:
    """Return whether `covariate` varies, and is an operand or selects one of `fixed_effects`."""
    values = covariate.values
    return len(np.unique(values[np.isfinite(values)])) > 1 and (
        covariate.is_operand
        or any(_is_function_of(values, elements.astype(float)) for elements in fixed_effects)
    )


def _is_function_of(values: Floats, levels: Floats | Ints) -> bool:
    """Return whether the known `values` are constant within each of the `levels`."""
    is_known = np.isfinite(values + levels)
    _, first, inverse = np.unique(levels[is_known], return_index=True, return_inverse=True)
    return bool((values[is_known][first][inverse] == values[is_known]).all())


def _is_monotonic(index: Ints, x: Floats) -> bool:
    """Return whether `x` is a strictly monotonic function of `index`."""
    steps = np.diff(x[np.unique(index, return_index=True)[1]])
    return len(steps) > 1 and (all(steps > 0) or all(steps < 0)) and _is_function_of(x, index)


def _find_covariance_inputs(model: FittedModel, name: str) -> set[str]:
    """Return the ancestors of `name`, except those of only the mean of a distribution."""
    expressions = [
        expression
        for relation in model.graph.relations
        if relation.name == name
        for expression in relation.get_right_side()[bool(relation.distribution_spec) :]
    ]
    return model.value_dependencies.find_ancestors(find_names(expressions))


def _is_random_effect(model: FittedModel, name: str, elements: Ints) -> bool:
    """Return whether the elements of `name` are a sample from a population that the model states.

    They are if they are discrete, have unknown parameters, belong to single rows, or are standard
    normal and multiplied by an unknown scale.
    """
    factors = [factor for factor in model.graph.factors if factor.array.name == name]
    parameters = [x for factor in factors for x in factor.distribution.parameters]
    if any(f.distribution.spec.discrete for f in factors) or any(
        x.is_symbolic.any() for x in parameters
    ):
        return True
    is_standard = all(np.isin(x.values, (0, 1)).all() for x in parameters)
    return len(np.unique(elements)) == len(elements) or (
        is_standard and any(_is_scaled(model, name, each) for each in model.graph.relations)
    )


def _is_scaled(model: FittedModel, name: str, relation: Relation) -> bool:
    """Return whether `relation` multiplies `name` by an expression of other unknowns alone."""
    stack = relation.get_right_side()
    while stack:
        call = stack.pop()
        if not isinstance(call, tree.Call):
            continue
        stack += call.arguments
        if call.name in _PRODUCTS:
            for operand, other in (call.arguments, call.arguments[::-1]):
                scales = find_names([other]) & model.arrays.keys()
                is_direct = isinstance(operand, tree.Reference) and operand.name == name
                if is_direct and scales and scales <= model.random_names:
                    return True
    return False
