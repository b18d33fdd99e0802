"""Rules for jointly normal variables. `analysis.gaussian_blocks` has the formulas."""

from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.planner.analysis.coloring import find_longest_sequence
from jagslite.planner.analysis.conjugacy import find_unassigned_conditionals
from jagslite.planner.analysis.gaussian_blocks import GaussianBlock, find_unassigned_blocks
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind

REQUIREMENT = "an unbounded normal node that enters only the means of normal nodes, linearly"


@define_rule("Gaussian block, integrated out", Phase.MARGINALIZE, REQUIREMENT)
def integrate_out_gaussian_block(state: PlannerState, config: PlannerConfig) -> PlannerState:
    blocks = state.run_analysis(find_unassigned_blocks, config)
    if not blocks:
        return state
    block, *smaller_blocks = blocks
    if reason := _find_reason_not_to_integrate(state, block, config):
        state = state.reject_variables(block.variables, reason)
    else:
        reason = "given the rest they are jointly normal, so they are drawn exactly"
        if len(state.chain_variables) > len(block.variables):
            block = block.unroll_if_small()
        state = state.eliminate_variables(
            SamplerAssignment(SamplerKind.GAUSSIAN, block.variables, reason, ", integrated out"),
            block.integrate(state.terms),
            [(block.variables, block.build_draw().refs)],
        )
    for smaller in smaller_blocks:
        state = state.reject_variables(smaller.variables, "only the largest block is considered")
    return state


def _find_reason_not_to_integrate(
    state: PlannerState, block: GaussianBlock, config: PlannerConfig
) -> str | None:
    size = len(block.variables)
    others = state.dag.exclude_nodes(state.unassigned_variables, block.variables)
    # The integral has no gradient, and a few coefficients add little to the cost of NUTS.
    if len(others) > min(config.max_small_block_size, 2 * size + 2):
        return "too many other nodes would be left without a gradient"
    is_replicated = sum(factor.elements.size for factor in state.joint.observed) >= 2 * size
    if len(others) * block.cost > config.max_integration_cost:
        # Gibbs updates of a sequence's scales mix slowly if each state is observed about once.
        is_sparse_sequence = (
            not is_replicated
            and len(others) <= config.max_sequence_parameter_count
            and block.cost < config.max_sequence_cost_per_state * size
            and 2
            * len(find_longest_sequence(state.terms, state.latent, state.unassigned_variables))
            > size
        )
        return None if is_sparse_sequence else "a factorisation for each evaluation is too costly"
    if is_replicated and size >= config.min_identifying_effect_count:
        batches = state.run_analysis(find_unassigned_conditionals)
        conjugate_count = sum(len(batch.variables) for batch in batches)
        if conjugate_count >= len(others):
            return "Gibbs updates of all the nodes are exact, cheaper and mix as well"
    return None


def assign_gaussian_blocks(state: PlannerState, blocks: list[GaussianBlock]) -> PlannerState:
    """Assign to each of `blocks` a Gibbs update that draws all its variables jointly."""
    reason = "they enter only the means of normal nodes, linearly"
    for block in blocks:
        state = state.assign_kernels(
            SamplerAssignment(SamplerKind.GAUSSIAN, block.variables, reason),
            build_assignment_kernel(block.variables, block.build_draw()),
        )
    return state
