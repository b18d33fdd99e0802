"""Replicates of the observations for predictive checks, with each unit's latent nodes redrawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagslite.errors import UsageError, format_suggestion
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.refs import are_nodes, decode_constants
from jagslite.jit.pointers import Floats, Mask
from jagslite.results.replicates import Replicates, Response
from jagslite.runtime.evaluation.draw_evaluation import Posterior
from jagslite.runtime.evaluation.expectations import Expectations
from jagslite.runtime.evaluation.fitted_model import FittedModel
from jagslite.runtime.evaluation.grouping import NO_GROUP, resolve_grouping
from jagslite.runtime.evaluation.log_likelihood import find_pseudo_observations
from jagslite.runtime.evaluation.new_data import NewData
from jagslite.runtime.evaluation.prediction import simulate_forward
from jagslite.runtime.evaluation.resampling import (
    ThinnedPosterior,
    find_sources,
    get_source_draws,
    parse_resample,
)
from jagslite.runtime.evaluation.specialization import SpecializedModel
from jagslite.runtime.evaluation.unit_effects import find_unit_effects

# The draws are thinned to this many replicated values, but not below `_MIN_DRAW_COUNT` draws.
_MAX_VALUE_COUNT, _MAX_VALUE_COUNT_IF_SIMULATED = 10_000_000, 1_000_000
_MIN_DRAW_COUNT = 400


def simulate_replicates(
    model: FittedModel,
    posterior: Posterior,
    names: Sequence[str] | None,
    group_by: str | None,
    resample: Any,
    with_expected: bool,
) -> Replicates:
    """Return the responses `names` with replicates. `Fit.check_predictive` documents the rest."""
    joint, overrides = Joint(model.graph), parse_resample(resample, model) or {}
    terms = joint.build_pointwise_log_likelihood()
    pseudo_observed = find_pseudo_observations(terms, posterior)
    factors = [f for f, _ in terms if f.distribution.spec.draw]
    factors = [f for f in factors if f.array.name not in pseudo_observed]
    masks = _select_responses(model, factors, names)
    grouping = None if group_by is None else resolve_grouping(model, group_by, masks)
    if grouping:
        masks = {name: grouping.indices[name] != NO_GROUP for name in masks}
        ungrouped = [name for name, mask in masks.items() if not mask.any()]
        if ungrouped and names is not None:
            raise UsageError(f"`group_by={group_by!r}` does not apply to `{ungrouped[0]}`")
        masks = {name: mask for name, mask in masks.items() if mask.any()}
    observations = [factor for factor in factors if factor.array.name in masks]
    constraints = [
        factor
        for factor in joint.observed
        if not factor.distribution.spec.draw or factor.array.name in pseudo_observed
    ]
    effects = find_unit_effects(
        model, joint, posterior, observations, grouping.indices if grouping else None, constraints
    )
    choices = _close_under_descendants(model, masks, dict.fromkeys(effects.names, True) | overrides)
    redrawn = [name for name, is_redrawn in choices.items() if is_redrawn]
    data = NewData(model, {}, redrawn)
    specialized = SpecializedModel(model, data, set(masks))
    graph, sources = (
        specialized.graph,
        find_sources(model, joint, data, specialized, choices, posterior),
    )

    expectations = Expectations(graph, masks, sources) if with_expected else None
    is_simulated = expectations is not None and not expectations.is_exact
    value_count = _MAX_VALUE_COUNT_IF_SIMULATED if is_simulated else _MAX_VALUE_COUNT
    sizes = [int(mask.sum()) for mask in masks.values()]
    posterior = ThinnedPosterior(posterior, max(value_count // sum(sizes), _MIN_DRAW_COUNT))
    expected: list[Any] = [None] * len(masks)
    if expectations:
        draws = get_source_draws(model, sources[expectations.variables], posterior)
        values = expectations.evaluate(draws, posterior).reshape(-1, sum(sizes))
        expected = np.split(values, np.cumsum(sizes)[:-1], axis=1)
    simulated = simulate_forward(model, graph, {}, masks, masks, sources, posterior)
    continuous = {f.array.name for f in observations if not f.distribution.spec.discrete}
    responses = [
        Response(
            name,
            mask,
            name not in continuous,
            _read_observed_values(model, name, mask, posterior),
            simulated[name].reshape(-1, mask.size)[:, mask.ravel()],
            expected_values,
            effects.unit_indices[name][mask],
            grouping.indices[name][mask] if grouping else None,
        )
        for (name, mask), expected_values in zip(masks.items(), expected, strict=True)
    ]
    redrawn_names = tuple(name for name in sorted(redrawn) if name not in masks)
    return Replicates(
        responses, len(posterior.keys), redrawn_names, grouping.labels if grouping else ()
    )


def _select_responses(
    model: FittedModel, factors: list[Factor], names: Sequence[str] | None
) -> dict[str, Mask]:
    """Return the observed or censored elements of `names`; by default, of all but covariates."""
    masks: dict[str, Mask] = {}
    for factor in sorted(factors, key=lambda factor: factor.relation.index):
        mask = masks.setdefault(factor.array.name, np.zeros(factor.array.refs.shape, bool))
        mask.reshape(-1)[factor.elements] = ~factor.x.is_symbolic | bool(factor.censoring_bounds)
    if not masks:
        raise UsageError(
            "the model has no observed variable that can be replicated",
            fix="Data in the zeros or ones trick, `dsum` or `dround` have no distribution to draw.",
        )
    if names is None:
        dependencies = model.value_dependencies
        leaves = [n for n in masks if not dependencies.find_descendants([n]) & masks.keys() - {n}]
        return {name: masks[name] for name in leaves or masks}
    for name in names or [""]:
        if not isinstance(name, str) or name not in masks:
            raise UsageError(
                f"`{name}` is not an observed variable; these are: {', '.join(masks)}",
                fix=format_suggestion(str(name), masks),
            )
    return {name: masks[name] for name in names}


def _close_under_descendants(
    model: FittedModel, masks: dict[str, Mask], choices: dict[str, bool]
) -> dict[str, bool]:
    """Add to `choices` each variable, observed or not, between a redrawn one and a response.

    Its data would otherwise be conditioned on, although they depend on the nodes being replaced.
    """
    dependencies = model.value_dependencies
    descendants = dependencies.find_descendants(name for name in choices if choices[name])
    ancestors = dependencies.find_ancestors(p for name in masks for p in dependencies.parents[name])
    return dict.fromkeys(descendants & ancestors & model.stochastic_names, True) | choices


def _read_observed_values(
    model: FittedModel, name: str, mask: Mask, posterior: Posterior
) -> Floats:
    """Return the data as one row or, if some are censored, as completed by each draw."""
    refs = model.arrays[name].refs[mask]
    if not are_nodes(refs).any():
        return decode_constants(refs)[None]
    return get_source_draws(model, refs, posterior).reshape(-1, len(refs))
