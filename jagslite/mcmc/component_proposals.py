"""A proposal that transfers weight between two components of a normal mixture.

Component j takes a random step in (log w, μ, log τ). A neighbour k changes so that the pair keeps
its total of the moments m = (w, wμ, w(μ² + 1/τ)), and the mixture's density hardly changes. A long
step in log w therefore splits or merges, as in Richardson and Green (1997), but in a fixed
dimension. As |∂m/∂(w, μ, τ)| = w²/τ², the Jacobian is (wⱼ′τⱼ′ / wⱼτⱼ) · (wₖτₖ′ / wₖ′τₖ)². If all
components share τ, the pair keeps only (w, wμ), and the Jacobian is (wⱼ′/wⱼ) · (wₖ/wₖ′).

Stick fractions are vₗ = wₗ/rₗ, where rₗ is the total weight of the labels from l on, so that
|∂v/∂w| = ∏ₗ 1/rₗ. Component j then takes a new label with probability proportional to that product,
and the others keep their order. Under beta(1, α) fractions this is the label's full conditional.
Under Dirichlet weights, the labels stay as they are.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, allocate_padded_array
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import copy_values

# Each proposal draws its step sizes log-uniformly from this range, and multiplies them by the
# factors below. The unit of a step in μ is the component's standard deviation.
_MIN_STEP_SIZE, _MAX_STEP_SIZE = 0.2, 2.5
_WEIGHT_STEP_FACTOR, _PRECISION_STEP_FACTOR = 4.0, 0.7
_WEIGHT_ONLY_PROBABILITY = 0.2
_FIELD_COUNT = 4


class ComponentArrays(NamedTuple):
    """Consecutive views of one buffer. A component keeps its index when its label changes."""

    weights: Floats
    means: Floats
    precisions: Floats
    order: Floats  # the index of the component that has each label


class Proposal(NamedTuple):
    component_count: int
    has_shared_precision: bool
    has_sticks: bool
    current: ComponentArrays
    proposed: ComponentArrays
    probabilities: Floats  # up to a factor, of a neighbour or of a label
    remainders: Floats


def allocate_proposal(count: int, has_shared_precision: bool, has_sticks: bool) -> Proposal:
    current, proposed = (
        ComponentArrays(*allocate_padded_array(_FIELD_COUNT * count).reshape(-1, count))
        for _ in range(2)
    )
    buffers = allocate_padded_array(count), allocate_padded_array(count)
    return Proposal(count, has_shared_precision, has_sticks, current, proposed, *buffers)


@jit_helper
def accept_proposal(proposal: Proposal) -> None:
    size = _FIELD_COUNT * proposal.component_count
    copy_values(proposal.proposed.weights, proposal.current.weights, size)


@jit_helper
def propose_transfer(
    rng: np.random.Generator, proposal: Proposal, count: int, tail_weight: float
) -> tuple[int, int, float]:
    """Propose a move among the first `count` components, after which `tail_weight` remains.

    Returns j, k, and the log of the Jacobian in (w, μ, τ) times the ratio of the probabilities of
    the reverse and the forward choices. That is not finite if the proposal is invalid.
    """
    current, proposed, probabilities = proposal.current, proposal.proposed, proposal.probabilities
    copy_values(current.weights, proposed.weights, _FIELD_COUNT * proposal.component_count)
    j = int(rng.random() * count)
    total = _weigh_neighbors(current, count, j, probabilities)
    k = _draw_index(rng, probabilities, count, total)
    ratio = total / probabilities[k]
    _perturb_component(rng, proposal, j)
    ratio *= _restore_moments(proposal, j, k)
    if not (j != k and proposed.weights[k] > 0.0 and proposed.precisions[k] > 0.0):
        return j, k, -math.inf
    total = _weigh_neighbors(proposed, count, j, probabilities)
    ratio *= probabilities[k] / total
    if proposal.has_sticks:
        ratio *= _propose_label(rng, proposal, count, tail_weight, j)
    return j, k, math.log(ratio)


@jit_helper
def _draw_index(rng: np.random.Generator, weights: Floats, count: int, total: float) -> int:
    threshold = rng.random() * total
    for k in range(count - 1):
        threshold -= weights[k]
        if threshold < 0.0:
            return k
    return count - 1


@jit_helper
def _weigh_neighbors(components: ComponentArrays, count: int, j: int, result: Floats) -> float:
    """Write wₖ / (1 + τₖ(μₖ − μⱼ)²/2)³ for each k other than j, and return the sum."""
    total, mean = 0.0, components.means[j]
    for k in range(count):
        distance = components.means[k] - mean
        spread = 1.0 + 0.5 * components.precisions[k] * distance * distance
        result[k] = components.weights[k] / (spread * spread * spread) if k != j else 0.0
        total += result[k]
    return total


@jit_helper
def _draw_step_size(rng: np.random.Generator) -> float:
    return _MIN_STEP_SIZE * math.exp(math.log(_MAX_STEP_SIZE / _MIN_STEP_SIZE) * rng.random())


@jit_helper
def _perturb_component(rng: np.random.Generator, proposal: Proposal, j: int) -> None:
    """Take a step that is symmetric in (log w, μ, log τ)."""
    weights, means, precisions, _ = proposal.proposed
    weights[j] *= math.exp(_WEIGHT_STEP_FACTOR * _draw_step_size(rng) * draw_standard_normal(rng))
    if rng.random() < _WEIGHT_ONLY_PROBABILITY:
        return
    step_size = _draw_step_size(rng)
    if not proposal.has_shared_precision:
        precisions[j] *= math.exp(_PRECISION_STEP_FACTOR * step_size * draw_standard_normal(rng))
    precision = math.sqrt(precisions[j] * proposal.current.precisions[j])
    means[j] += step_size * draw_standard_normal(rng) / math.sqrt(precision)


@jit_helper
def _restore_moments(proposal: Proposal, j: int, k: int) -> float:
    """Change component k to offset the change in component j, and return the Jacobian."""
    w, mu, tau, _ = proposal.current
    new_w, new_mu, new_tau, _ = proposal.proposed
    offset, new_offset = mu[j] - mu[k], new_mu[j] - mu[k]  # the moments are taken about μₖ
    new_w[k] = w[k] + (w[j] - new_w[j])
    shift = (w[j] * offset - new_w[j] * new_offset) / new_w[k]
    new_mu[k] = mu[k] + shift
    if proposal.has_shared_precision:
        return float(new_w[j] / w[j] * (w[k] / new_w[k]))
    second_moment = w[k] / tau[k] + w[j] * (offset**2 + 1.0 / tau[j])
    second_moment -= new_w[j] * (new_offset**2 + 1.0 / new_tau[j])
    new_tau[k] = 1.0 / (second_moment / new_w[k] - shift**2)
    jacobian = new_w[j] / w[j] * (new_tau[j] / tau[j])
    return float(jacobian * (w[k] / new_w[k] * (new_tau[k] / tau[k])) ** 2)


@jit_helper
def _weigh_labels(
    proposal: Proposal, components: ComponentArrays, count: int, tail_weight: float, j: int
) -> float:
    """Write ∏ 1/r, up to a factor, for each label that component j could have. Return the sum."""
    remainders, index = proposal.remainders, count - 1  # of the other components
    remainders[index] = tail_weight
    for label in range(count - 1, -1, -1):
        k = int(components.order[label])
        if k != j:
            index -= 1
            remainders[index] = remainders[index + 1] + components.weights[k]
    product = total = proposal.probabilities[0] = 1.0
    for label in range(1, count):
        product *= remainders[label - 1] / (remainders[label] + components.weights[j])
        proposal.probabilities[label] = product
        total += product
    return total


@jit_helper
def _propose_label(
    rng: np.random.Generator, proposal: Proposal, count: int, tail_weight: float, j: int
) -> float:
    """Give component j a random label. Return the probability of its old one over its new one's."""
    order, probabilities, label = proposal.proposed.order, proposal.probabilities, 0
    while order[label] != j:
        label += 1
    total = _weigh_labels(proposal, proposal.current, count, tail_weight, j)
    backward = probabilities[label] / total
    total = _weigh_labels(proposal, proposal.proposed, count, tail_weight, j)
    new_label = _draw_index(rng, probabilities, count, total)
    direction = 1 if new_label > label else -1
    for index in range(label, new_label, direction):
        order[index] = order[index + direction]
    order[new_label] = j
    return float(backward * total / probabilities[new_label])
