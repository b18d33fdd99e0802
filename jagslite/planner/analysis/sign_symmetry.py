"""Groups of variables whose joint change of sign leaves the likelihood unchanged.

Give each node a parity in GF(2): 1 if it changes sign. A sum n = Σ aₖ·bₖ needs n + aₖ + bₖ = 0 for
every k. A node with a symmetric prior has the parity of its location, if that is random. Constants,
every other parameter, and the operands and result of every other operation have parity 0. Each
connected component of the solution is a group, such as one factor's loadings and scores.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagslite.density.latent_nodes import SYMMETRIC_FAMILIES
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint, has_data
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import ZERO, are_nodes
from jagslite.ir.small_arrays import find_nonzero, has_any
from jagslite.jit.pointers import Ints, Mask

_MIN_IDENTIFYING_Z_SCORE = 4.0  # of 0, under a normal prior
_CHUNK_LENGTH = 1 << 20  # of operands, which bounds the memory for their indices


class SignGroup(NamedTuple):
    variables: Ints  # without those whose bounds fix their sign
    is_exact: bool  # the prior is unchanged too, and no bound fixes a sign


def find_sign_groups(joint: Joint) -> list[SignGroup]:
    """Return the groups that contain both operands of a product, neither with a fixed sign."""
    dag, factors = joint.dag, joint.latent + joint.observed + joint.censored
    parameters = [p.refs.ravel() for f in factors for p in f.distribution.parameters]
    parents = np.concatenate([NO_NODES, *parameters])
    end = int(parents[are_nodes(parents)].max(initial=-1)) + 1
    is_signed = np.zeros(end + 1, bool)
    is_signed[:end] = (dag.low[:end] < 0) & (dag.high[:end] > 0)
    operands = dag.operands[: dag.start[end]]
    chunks = range(0, max(len(operands), 1), _CHUNK_LENGTH)
    is_signed = np.concatenate(
        [gather_mask(is_signed, operands[start : start + _CHUNK_LENGTH]) for start in chunks]
    )
    # The operands of a product are adjacent, and start at an even position in a sum.
    positions = find_nonzero(is_signed[:-1] & is_signed[1:])
    users = dag.start[: end + 1].searchsorted(positions, side="right") - 1
    if not has_any((dag.code[users] == op.SUM) & ((positions - dag.start[users]) % 2 == 0)):
        return []
    is_sum = (dag.code[:end] == op.SUM) & dag.mark_ancestors(parents)[:end]
    products = list_products(dag, np.flatnonzero(is_sum))
    products = products[:, are_nodes(products).all(axis=0) & (products[1] != products[2])]
    products = products[:, have_both_signs(dag, products[1:]).all(axis=0)]
    if not products.size:
        return []

    classes = _solve_parities(dag, np.concatenate(list(_iterate_equations(joint)), axis=1))
    variables = np.unique(np.concatenate([f.x.refs[f.x.is_symbolic] for f in joint.latent]))
    is_asymmetric = dag.build_mask(np.concatenate(list(map(_find_asymmetric, joint.latent))))
    first, second = classes[products[1:] + 1]
    identified = np.concatenate([NO_NODES, *map(_find_identified_signs, joint.latent)])
    groups = []
    for label in np.setdiff1d(first[first == second], np.append(classes[identified + 1], 0)):
        members = variables[classes[variables + 1] == label]
        is_exact = not is_asymmetric[members].any()
        groups.append(SignGroup(members[have_both_signs(dag, members)], is_exact))
    return groups


def have_both_signs(dag: ExpressionGraph, nodes: Ints) -> Mask:
    return np.asarray((dag.low[nodes] < 0) & (dag.high[nodes] > 0))


def list_products(dag: ExpressionGraph, sums: Ints) -> Ints:
    """Return the rows n, aₖ and bₖ, with a column for each product in `sums`."""
    users, operands = dag.list_operands(sums)
    return np.array([users[::2], operands[::2], operands[1::2]])


def _equate(a: Ints, b: Ints | int = ZERO) -> Ints:
    return np.array(np.broadcast_arrays(a, b, ZERO)).reshape(3, -1)


def _is_location_family(factor: Factor) -> bool:
    return factor.distribution.spec.name in SYMMETRIC_FAMILIES


def _iterate_equations(joint: Joint) -> Iterator[Ints]:
    """Yield three rows of refs. The parities in each column sum to 0."""
    dag, locations = joint.dag, [NO_NODES]
    even = [NO_NODES, *(condition.refs.ravel() for condition in joint.cut_point_constraints)]
    for factor in joint.latent + joint.observed + joint.censored:
        parents, x = factor.get_parents(), factor.x.refs
        spec = factor.distribution.spec
        is_determined = spec.discrete or spec.observable or spec.geometry != "free"
        if is_determined or factor.censoring_bounds or has_data(factor).any():
            even.append(x.ravel())
        elif _is_location_family(factor):
            location, *parents = parents
            refs = location.refs.reshape(location.shape[0], -1)
            refs, x = np.broadcast_arrays(refs, x.reshape(len(x), -1))
            yield _equate(x[are_nodes(refs)], refs[are_nodes(refs)])
            locations.append(refs.ravel())
        even += [parent.refs.ravel() for parent in parents]
    nodes = np.flatnonzero(dag.mark_ancestors(np.concatenate(even + locations)))
    yield list_products(dag, nodes[dag.code[nodes] == op.SUM])
    even += dag.list_operands(nodes[dag.code[nodes] != op.SUM])
    yield _equate(np.concatenate(even))


def _solve_parities(dag: ExpressionGraph, equations: Ints) -> Ints:
    """Return the class of node n at index n + 1. A class has one parity, which is 0 in class 0."""
    classes = np.arange(len(dag) + 1)
    equations = np.where(are_nodes(equations), equations + 1, 0)
    has_fixed_sign = np.append(False, ~have_both_signs(dag, np.arange(len(dag))))
    while True:
        low, middle, high = np.sort(classes[equations], axis=0)
        # Equal parities cancel, so a repeated class makes the third one 0.
        is_repeated = (low == middle) | (middle == high)
        larger = np.where(middle == high, low, high)
        smaller = np.where(is_repeated, 0, middle)
        is_merged = (is_repeated | (low == 0)) & (larger != smaller)
        is_open = ~is_repeated & (low != 0)
        if is_merged.any():
            np.minimum.at(classes, larger[is_merged], smaller[is_merged])
        elif is_open.any():  # a product of three, of which a scale is the one to leave unchanged
            nodes = equations[:, is_open].ravel()
            scales = nodes[has_fixed_sign[nodes]]
            classes[classes[scales if len(scales) else nodes]] = 0
        else:
            return classes
        while not np.array_equal(roots := classes[classes], classes):
            classes = roots
        equations = equations[:, is_merged | is_open]


def _find_identified_signs(factor: Factor) -> Ints:
    """Return the variables whose normal prior is far from 0, so that no chain starts mirrored."""
    if factor.distribution.spec.name != "dnorm":
        return NO_NODES
    mean, precision = (each.values.reshape(-1) for each in factor.distribution.parameters)
    is_distant = mean * mean * precision > _MIN_IDENTIFYING_Z_SCORE**2
    return np.asarray(factor.x.refs[is_distant & factor.x.is_symbolic])


def _find_asymmetric(factor: Factor) -> Ints:
    """Return the variables of `factor` whose prior may change with their sign."""
    distribution, x = factor.distribution, factor.x.refs.reshape(len(factor), -1)
    is_symmetric = np.zeros(x.shape, bool)
    low, high = factor.x.dag.get_bounds(x)
    is_truncated = distribution.lower is not None or distribution.upper is not None
    if _is_location_family(factor) and not is_truncated:
        location, precision = (parameter.refs for parameter in distribution.parameters[:2])
        is_symmetric |= (are_nodes(location) | (location == ZERO)).reshape(len(location), -1)
        if precision.ndim == 3:
            is_symmetric &= (precision[:, ~np.eye(x.shape[1], dtype=bool)] == ZERO).all()
    elif distribution.spec.name in ("dunif", "dflat") and not is_truncated:
        is_symmetric |= not any(each.is_symbolic.any() for each in distribution.parameters)
    return np.asarray(x[are_nodes(x) & ~(is_symmetric & (low == -high))])
