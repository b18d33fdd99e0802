"""The marginal likelihood and the Savage-Dickey ratio, as ratios of integrals.

If observations C only constrain the prior, then p(y | C) = p(y, C)/p(C). A point null δ = δ₀ is one
more such condition, and its Savage-Dickey ratio is p(δ₀ | y)/p(δ₀) = p(y | δ₀)/p(y).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jagslite.errors import DataError, ModelError, UsageError
from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.refs import are_nodes
from jagslite.jit.pointers import Floats
from jagslite.language import parse_text
from jagslite.runtime.evaluation.bridge_sampling import Estimate
from jagslite.runtime.evidence import priors
from jagslite.runtime.evidence.chains import ModelVariant, PosteriorSampler
from jagslite.runtime.evidence.integration import integrate_density
from jagslite.runtime.evidence.observations import compute_trick_offset
from jagslite.runtime.monitors import resolve_monitor

_NULL_NAME = "savage.dickey.null"


def estimate_marginal_likelihood(
    model: ModelVariant,
    create_sampler: Callable[[], PosteriorSampler],
    method: str,
    mcse: float,
    rng: np.random.Generator,
    requires_proper_prior: bool = True,
) -> Estimate:
    """Return log p(y | C). Without `requires_proper_prior`, it may lack the prior's constant."""
    graph = model.build_graph()
    joint, conditions = Joint(graph), _find_conditions(graph)
    priors.validate_joint_distribution(joint)
    log_mass = priors.compute_log_prior_mass(joint) if requires_proper_prior else 0.0
    log_mass -= compute_trick_offset(graph)
    if not conditions:
        estimate = integrate_density(model, create_sampler, method, mcse, rng)
        return estimate._replace(log_value=estimate.log_value - log_mass)

    prior = replace(model, edit_graph=lambda g: priors.remove_data(g, _find_conditions(g)))
    log_mass -= priors.compute_log_prior_mass(Joint(prior.build_graph()))
    normalizer = integrate_density(
        prior, lambda: PosteriorSampler.warm_up(prior.compile(), rng), "auto", 0.7 * mcse, rng
    )
    remaining_mcse = math.sqrt(mcse**2 - min(normalizer.mcse, 0.7 * mcse) ** 2)
    estimate = integrate_density(model, create_sampler, method, remaining_mcse, rng)
    log_value = estimate.log_value - normalizer.log_value - log_mass
    method = normalizer.method if estimate.method == "exact" else estimate.method
    return Estimate(log_value, math.hypot(estimate.mcse, normalizer.mcse), method)


def _find_conditions(graph: Graph) -> list[Factor]:
    nulls = [f for f in graph.factors if f.array.name.startswith(_NULL_NAME)]
    return priors.find_prior_constraints(graph) + nulls


def estimate_log_savage_dickey_ratio(
    model: ModelVariant,
    create_sampler: Callable[[], PosteriorSampler],
    name: str,
    value: Floats,
    mcse: float,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return log p(y | `name` = `value`) − log p(y), and its error."""
    null = _add_point_null(model, name, value)
    mcse /= math.sqrt(2)
    try:
        compiled = null.compile()
        sampler = PosteriorSampler.warm_up(compiled, rng)
    except (ModelError, DataError) as error:
        raise UsageError(
            f"the model cannot be conditioned on `{name}` = {value}",
            fix="The value must be possible, and the node must be a `~` node or a linear function "
            "of those. Otherwise fit the null model, and use `compute_bayes_factor`.",
        ) from error
    numerator = estimate_marginal_likelihood(null, lambda: sampler, "auto", mcse, rng, False)
    denominator = estimate_marginal_likelihood(model, create_sampler, "auto", mcse, rng, False)
    return numerator.log_value - denominator.log_value, math.hypot(numerator.mcse, denominator.mcse)


def _add_point_null(model: ModelVariant, name: str, value: Floats) -> ModelVariant:
    """Return `model` with an observed `dsum` for each element of `name`."""
    graph = model.build_graph()
    spec = resolve_monitor(graph, None, name)
    if not are_nodes(spec.refs).any():
        raise UsageError(f"`{name}` is observed or constant, so it has no point null")
    if value.shape not in ((), spec.refs.shape):
        raise UsageError(f"`value` has the shape {value.shape}, but `{name}` has {spec.refs.shape}")
    subscripts = [f"[{','.join(map(str, index))}]" for index in itertools.product(*spec.indices)]
    null_values = np.broadcast_to(value, spec.refs.shape).ravel()
    relations, values = [], dict(model.spec.data.values)
    for index in np.flatnonzero(are_nodes(spec.refs)):
        node = spec.name + subscripts[index] if spec.indices else spec.name
        relations.append(f"{_NULL_NAME}{index} ~ dsum({node})")
        values[f"{_NULL_NAME}{index}"] = null_values[[index]]
    statements = parse_text(f"model {{ {'; '.join(relations)} }}").model
    return ModelVariant(
        replace(model.tree, model=(*model.tree.model, *statements)),
        model.spec._replace(data=replace(model.spec.data, values=values)),
    )
