"""Auxiliary variables that make logit and probit terms quadratic in their predictor ψ.

Logit (Polson, Scott and Windle 2013): with ω ~ PG(n, ψ), the term −n·log(1 + exp ψ) becomes
    −nψ/2 − ωψ²/2.
Probit (Albert and Chib 1993): with s a sum of n positive N(ψ, 1) draws, the term n·log Φ(ψ) becomes
    sψ − nψ²/2.
A latent normal sequence is then a Gaussian block. One iteration draws the auxiliary variables,
updates the other variables with the block integrated out, and draws the block.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, get_operand, primitive, reciprocal
from jagslite.ir.functions import softplus, square
from jagslite.ir.refs import gather_node_values
from jagslite.ir.small_arrays import has_any
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.library.discrete import BERNOULLI, BINOMIAL
from jagslite.library.random_variates import truncated_normal
from jagslite.library.special import log_phi
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.numerics.polya_gamma import draw_polya_gamma
from jagslite.planner.analysis.coloring import find_longest_sequence
from jagslite.planner.analysis.gaussian_blocks import find_unassigned_blocks
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, apply_rules, define_rule
from jagslite.planner.rules import enumeration, general_purpose
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_draw_truncated_normal = jit_helper(forceinline=True)(truncated_normal.function)


@primitive(op.RANDOM, low=0.0)
def _draw_omega(rng: np.random.Generator, count: float, psi: float) -> float:
    return draw_polya_gamma(rng, int(count), psi)


@primitive(op.RANDOM, low=0.0)
def _draw_positive_sum(rng: np.random.Generator, count: float, psi: float) -> float:
    total = 0.0
    for _ in range(int(count)):
        total += _draw_truncated_normal(rng, 0.0, math.inf, psi, 1.0)
    return total


@define_rule(
    "Gaussian block, augmented",
    Phase.MARGINALIZE,
    "a normal node that binary data depend on linearly",
)
def augment_binary_sequence(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    terms = state.terms
    is_logit, is_probit = find_binary_terms(terms)
    if not has_any(is_logit | is_probit):
        return Rejection("the model has no binary data with a logit or probit link")
    if reason := _find_reason_to_prefer_nuts(state, is_logit | is_probit, config):
        return Rejection(reason)

    augmented = add_auxiliary_variables(state, is_logit, is_probit)
    blocks = find_unassigned_blocks(augmented, config)
    min_size = len(state.unassigned_variables) - config.max_small_block_size
    if len(blocks) != 1 or len(blocks[0].variables) < min_size:
        return Rejection("too many nodes would lie outside one jointly normal block")
    (block,) = blocks
    links = ["Pólya-Gamma"] * bool(is_logit.any()) + ["probit"] * bool(is_probit.any())
    assignment = SamplerAssignment(
        SamplerKind.GAUSSIAN,
        block.variables,
        "given auxiliary variables for the binary data, they are jointly normal",
        ", " + " and ".join(links),
    )
    collapsed = augmented.replace_terms(block.integrate(augmented.terms)).assign_kernels(assignment)
    collapsed = apply_rules(
        collapsed, [enumeration.assign_enumeration, *general_purpose.RULES], config
    )
    block_kernel = build_assignment_kernel(block.variables, block.build_draw())
    # The block stays in the chain, so initial values are judged by the original terms.
    return collapsed.append_kernels(block_kernel).replace_terms(terms)


def find_binary_terms(terms: Terms) -> tuple[Mask, Mask]:
    """Return masks of the logit terms and of the probit terms."""
    has_integer_weight, codes = terms.weight == np.rint(terms.weight), terms.codes
    is_logit = has_integer_weight & (codes == softplus.code) & (terms.weight < 0)
    return is_logit, has_integer_weight & (codes == log_phi.code) & (terms.weight > 0)


def add_auxiliary_variables(
    state: PlannerState, is_logit: Mask, is_probit: Mask, completes_squares: bool = False
) -> PlannerState:
    """Replace the marked terms by their quadratic forms, and add the kernel that draws ω and s.

    With `completes_squares`, each form is one square, which adds a function of ω or s alone.
    """
    dag, terms = state.dag, state.terms
    auxiliary, quadratics, draws = [], [], []
    for is_selected in (is_logit, is_probit):
        if not (size := int(is_selected.sum())):
            continue
        psi, n = get_operand(Expr(dag, terms.right[is_selected])), np.abs(terms.weight[is_selected])
        auxiliary.append(dag.add_variables(size, 0.0))
        if is_selected is is_logit:
            omega = Expr(dag, auxiliary[-1])
            if completes_squares:
                quadratics.append(-0.5 * (omega * square(psi + reciprocal(omega) * (0.5 * n))))
            else:
                quadratics.append(psi * (-0.5 * n) - 0.5 * (omega * square(psi)))
            draws.append(_draw_omega(dag.allocate_stream_ids(size), n, psi))
        else:
            s = Expr(dag, auxiliary[-1])
            if completes_squares:
                quadratics.append(square(psi - s * (1.0 / n)) * (-0.5 * n))
            else:
                quadratics.append(s * psi - square(psi) * (0.5 * n))
            draws.append(_draw_positive_sum(dag.allocate_stream_ids(size), n, psi))
    variables = np.concatenate(auxiliary)
    # Later kernels evaluate the density when the chain starts, so this one runs then too.
    kernel = build_assignment_kernel(variables, concatenate(draws), runs_at_start=True)
    terms = (terms.drop(is_logit | is_probit) + Terms.from_expressions(dag, quadratics)).flatten()
    return state.replace_terms(terms).add_auxiliary_variables(variables).append_kernels(kernel)


def _find_reason_to_prefer_nuts(
    state: PlannerState, is_binary: Mask, config: PlannerConfig
) -> str | None:
    """Augmentation is faster on a long sequence with few trials at each node."""
    priors = state.terms.take(~is_binary)
    sequence = find_longest_sequence(priors, state.latent, state.unassigned_variables)
    if len(sequence) < config.min_augmented_sequence_length:
        return (
            f"there is no latent sequence of {config.min_augmented_sequence_length} nodes or more"
        )
    max_trials = config.max_trials_per_operand * priors.select_dependent(sequence).count_operands()
    max_trials *= min(len(sequence) / config.long_sequence_length, 1)
    if np.abs(state.terms.weight[is_binary]).sum() > max_trials:
        return "each trial needs an auxiliary draw, and there are too many trials"
    successes, trials = _count_outcomes(state, sequence)
    if not len(trials) or _has_long_runs(successes, trials, config):
        return "long runs of one outcome would make it mix slowly"
    return None


def _count_outcomes(state: PlannerState, sequence: Ints) -> tuple[Floats, Floats]:
    """Return the successes and trials at each node of `sequence` that has any, in order."""
    last_node = state.dag.propagate_max_label(sequence, np.arange(1, len(sequence) + 1))
    counts = np.zeros((2, len(sequence) + 1))
    for factor in state.joint.observed:
        if factor.distribution.spec in (BERNOULLI, BINOMIAL):
            probability, *size = factor.distribution.arguments
            nodes = np.broadcast_to(gather_node_values(last_node, probability.refs, 0), len(factor))
            np.add.at(counts[0], nodes, factor.x.values)
            np.add.at(counts[1], nodes, size[0].values if size else 1.0)
    successes, trials = counts[:, 1:][:, counts[1, 1:] > 0]
    return successes, trials


def _has_long_runs(successes: Floats, trials: Floats, config: PlannerConfig) -> bool:
    """A long run of one outcome means a large |ψ|, at which ψ moves in small steps."""
    outcomes = (successes == trials) * 1 - (successes == 0)  # 0 where the trials are mixed
    run_indices = np.cumsum(np.diff(outcomes, prepend=0) != 0)
    run_lengths = np.bincount(run_indices, trials * (outcomes != 0))
    is_long = run_lengths >= min(config.long_run_length, trials.sum() / 5)
    return bool(run_lengths[is_long].sum() > config.max_long_run_fraction * trials.sum())
