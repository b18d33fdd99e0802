"""The convergence checks of a run, which use the model and its chains as well as the draws."""

import math
from collections.abc import Sequence

import numpy as np

from jagslite.density.checks import stuck_nodes
from jagslite.density.checks.identification import find_redundant_variables
from jagslite.density.checks.node_densities import NodeDensities, collect_variables, find_node
from jagslite.graph.joint import Joint
from jagslite.initialization.dispersion import is_top_level
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints
from jagslite.planner.state import PlannerState, SamplerKind
from jagslite.results.convergence import WARNING_ESS, check_convergence
from jagslite.results.fit import Fit
from jagslite.runtime.chain import Chain
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.posterior_checks import compute_latent_values, copy_graph

# Other samplers of discrete nodes integrate out the parameters that would hold them fixed.
_CONDITIONAL_SAMPLERS = tuple(
    kind.value for kind in (SamplerKind.ENUMERATION, SamplerKind.SLICE, SamplerKind.BLOCK_SLICE)
)
_MIN_ITERATIONS = 300  # with fewer, a node may be constant by chance
_MAX_NODES_PER_RELATION, _MAX_SCREENED_NODES, _MAX_TESTED_CHANGES = 16, 64, 6
_MAX_INDICATOR_COUNT = 8  # in one relation; more are labels, on which the chains may disagree

_MAX_TESTED_OPERANDS = 600_000  # each test takes hundreds of gradients of the whole density
_STUCK_REMEDY = (
    "The nodes that depend on it hold it fixed, so its draws do not show its probabilities. "
    'Try `samplers="tempering"`, or give those nodes less vague priors.'
)


def check_run(compiled: CompiledModel, chains: Sequence[Chain], fit: Fit) -> list[str]:
    """Return warning messages for `fit`, whose draws `chains` have just made."""
    if compiled.planner_state.is_exact and fit.chains * fit.draws >= WARNING_ESS:
        return []
    with np.errstate(all="ignore"):
        messages = check_convergence(fit, lambda: find_redundant_nodes(compiled, chains[0]))
        if chains[0].context.iteration >= _MIN_ITERATIONS and fit.chains * fit.draws >= WARNING_ESS:
            stuck = _check_constant_nodes(compiled, chains)
            messages += [] if any("never changes" in text for text in messages) else stuck
    if messages and (count := max(chain.transition_count for chain in chains)) > 1:
        messages.append(
            f"Warm-up measured slow mixing, so an iteration already has up to {count} transitions."
        )
    return messages


@np.errstate(all="ignore")
def find_redundant_nodes(compiled: CompiledModel, chain: Chain) -> list[str]:
    """Return the labels of the top-level nodes that the model reads only in combination."""
    latent = compiled.joint.latent
    variables = collect_variables(
        [f for f in latent if is_top_level(f) and not f.distribution.spec.discrete]
    )
    if len(variables) < 2:
        return []
    model = NodeDensities.from_joint(compiled.joint, compute_latent_values(compiled, [chain])[0])
    return [find_node(latent, v)[1] for v in find_redundant_variables(model, variables)]


def _list_conditionally_sampled(state: PlannerState) -> list[Ints]:
    """Return the discrete variables that are updated given all others, by relation and size."""
    rows = [row.variables for row in state.assignments if row.label in _CONDITIONAL_SAMPLERS]
    variables = np.concatenate([NO_NODES, *rows])
    variables = variables[state.dag.is_integer[variables] != 0]
    return sorted(state.latent.split_by_relation(variables), key=len) if len(variables) else []


def _check_constant_nodes(compiled: CompiledModel, chains: Sequence[Chain]) -> list[str]:
    """Return a message if a discrete node, monitored or not, is constant but should vary."""
    state, latent, dag = compiled.planner_state, compiled.joint.latent, compiled.graph.dag
    candidates = NO_NODES
    for array in _list_conditionally_sampled(state):
        indices = dag.get_state_indices(array)
        lowest, highest = np.array(
            [[values[indices] for values in chain.mixing.extremes] for chain in chains]
        ).swapaxes(0, 1)
        is_constant, is_equal = (lowest == highest).all(axis=0), np.ptp(lowest, axis=0) == 0
        if len(array) <= _MAX_INDICATOR_COUNT and (is_constant & ~is_equal).any():
            label = find_node(latent, array[is_constant & ~is_equal][0])[1]
            return [f"`{label}` never changes, and the chains disagree on it. {_STUCK_REMEDY}"]
        if len(array := array[is_constant & is_equal]):
            stride = math.ceil(len(array) / _MAX_NODES_PER_RELATION)
            candidates = np.append(candidates, array[::stride])[:_MAX_SCREENED_NODES]
    if not len(candidates):
        return []
    changes = stuck_nodes.list_blocked_changes(
        state.latent, state.terms, chains[0].context.state, candidates
    )
    if not changes:
        return []
    joint, position = Joint(copy_graph(compiled)), compute_latent_values(compiled, chains[:1])[0]
    count = max(_MAX_TESTED_OPERANDS // state.terms.count_operands(), 1)
    for change in changes[: min(count, _MAX_TESTED_CHANGES)]:
        if stuck_nodes.is_probable_change(joint, position, change):
            label = find_node(latent, change.variable)[1]
            cause = f"`{label}` never changes, although the value {change.value:g} is plausible."
            return [f"{cause} {_STUCK_REMEDY}"]
    return []
