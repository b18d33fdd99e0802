"""The partition of a model with `cut` into stages, each of which reads only earlier ones.

A stochastic node is connected to the latent variables that it reads other than through `cut`. A
connected component is a module. Its stage is the length of the longest chain of cuts above it.
"""

import copy
import itertools

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import stack
from jagslite.ir.refs import are_nodes, gather_node_values
from jagslite.jit.pointers import Ints
from jagslite.library.elementwise import cut

_NO_STAGE = -1


def _link_rows(factor: Factor) -> Ints:
    """Return, for each node of `factor`, a ref that depends on its value and on its parents."""
    parts = [x.reshape(x.shape[0], -1).pack_vector() for x in (factor.x, *factor.get_parents())]
    return stack(parts).pack_vector().refs


def split_stages(joint: Joint) -> list[Joint]:
    """Return the stochastic nodes of each stage. Predictions are in none, nor are observed nodes
    that read latent variables only through `cut`."""
    groups = joint.latent, joint.observed, joint.censored
    links = [[_link_rows(factor) for factor in group] for group in groups]
    constraints = [term.reshape(-1) for term in joint.cut_point_constraints]
    roots = np.concatenate([*itertools.chain(*links), *(term.refs for term in constraints)])
    stages = _compute_stages(joint, roots)
    parts = []
    for stage in range(stages.max() + 1):

        def select_rows(refs: Ints, stage: int = stage) -> Ints:
            return np.flatnonzero(gather_node_values(stages, refs, _NO_STAGE) == stage)

        part = copy.copy(joint)
        part.latent, part.observed, part.censored = (
            [
                factor.take(rows)
                for factor, refs in zip(group, group_links, strict=True)
                if len(rows := select_rows(refs))
            ]
            for group, group_links in zip(groups, links, strict=True)
        )
        part.cut_point_constraints = [term[select_rows(term.refs)] for term in constraints]
        part.forward = []
        parts.append(part)
    return parts


def _compute_stages(joint: Joint, roots: Ints) -> Ints:
    """Return the stage of each ancestor of `roots` that reads a latent variable without a cut."""
    dag, node_count = joint.dag, len(joint.dag)
    cuts = np.flatnonzero(dag.code[:node_count] == cut.code)
    users = np.repeat(np.arange(node_count), dag.count_operands(np.arange(node_count)))
    operands = dag.operands[: len(users)].copy()
    is_edge = are_nodes(operands) & dag.mark_ancestors(roots)[users] & ~dag.build_mask(cuts)[users]
    users, operands = users[is_edge], operands[is_edge]
    variables = np.concatenate([f.x.refs[f.x.is_symbolic] for f in joint.latent])
    is_direct = dag.build_mask(variables)
    while (is_new := is_direct[operands] & ~is_direct[users]).any():
        is_direct[users[is_new]] = True
    is_edge = is_direct[operands]
    edges = users[is_edge], operands[is_edge]
    matrix = coo_array((np.ones(is_edge.sum()), edges), shape=(node_count + 1,) * 2)
    modules = connected_components(matrix, directed=False)[1]
    direct_nodes = np.flatnonzero(is_direct)
    # The inputs of a module: operands of its nodes that reach latent variables only through a cut.
    is_input = is_direct[users] & ~is_edge
    readers, inputs = modules[users[is_input]], operands[is_input]
    module_stages = np.zeros(node_count + 1, np.int64)
    for _ in range(min(len(cuts), len(np.unique(readers))) + 1):
        previous = module_stages.copy()
        labels = dag.propagate_max_label(variables, module_stages[modules[variables]] + 1)
        np.maximum.at(module_stages, readers, labels[inputs])
        if (module_stages == previous).all():
            stages = np.full(node_count + 1, _NO_STAGE)
            stages[direct_nodes] = module_stages[modules[direct_nodes]]
            return stages
    is_cyclic = dag.build_mask(variables[(module_stages != previous)[modules[variables]]])
    is_cyclic &= dag.mark_ancestors(cuts)
    factor = next(f for f in joint.latent if gather_mask(is_cyclic, f.x.refs).any())
    raise ModelError(
        f"`{factor.array.name}` is above a `cut`, but is also linked to the nodes below it, so "
        "feedback is not cut",
        factor.relation.position,
        "Apply `cut` to every unknown node that the two parts have in common, wherever the lower "
        "part reads it.",
    )
