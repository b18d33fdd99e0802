"""Parameters that the model reads only through a combination, such as their sum or product.

The Jacobian of the parameters of all stochastic nodes, with respect to the top-level parameters,
then has a null space (Catchpole and Morgan 1997, "Detecting parameter redundancy"). The test is
sufficient only: it does not see a redundancy that appears once latent nodes are integrated out.
"""

import numpy as np

from jagslite.density.checks.node_densities import Evaluator, NodeDensities, collect_parent_refs
from jagslite.ir.refs import are_nodes
from jagslite.jit import blas
from jagslite.jit.pointers import Ints

_MAX_VARIABLES, _MAX_JACOBIAN_SIZE = 200, 4_000_000
_RELATIVE_STEP = 1e-5
_MAX_SINGULAR_VALUE = 1e-7  # of a null direction, with columns of length 1
_MIN_NULL_COMPONENT = 1e-3


def find_redundant_variables(model: NodeDensities, variables: Ints) -> Ints:
    """Return those of the continuous `variables` that can move together without any effect."""
    dag, variables = model.dag, variables[:_MAX_VARIABLES]
    refs = np.unique(collect_parent_refs(model.factors))
    refs = refs[are_nodes(refs)]
    refs = refs[dag.mark_descendants(variables)[refs]]
    if not 0 < len(refs) * len(variables) <= _MAX_JACOBIAN_SIZE:
        return variables[:0]
    evaluator, columns = Evaluator(dag, refs, model.position), []
    for variable, x in zip(
        variables, model.position[dag.get_state_indices(variables)], strict=True
    ):
        outputs, step = [], _RELATIVE_STEP * (abs(x) or 1.0)
        for value in (x + step, x - step, x):
            evaluator.assign(variable[None], value)
            outputs.append(evaluator.evaluate())
        columns.append(np.nan_to_num(outputs[0] - outputs[1], posinf=0.0, neginf=0.0))
    jacobian = np.array(columns)
    # A variable without any effect, as of an empty mixture component, is confounded with no other.
    has_effect = jacobian.any(axis=1)
    jacobian = jacobian[has_effect] / np.abs(jacobian[has_effect]).max(axis=1, keepdims=True)
    jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True)
    with blas.limit_to_one_thread():
        vectors, singular_values, _ = np.linalg.svd(jacobian, full_matrices=False)
    row_space = vectors[:, singular_values > _MAX_SINGULAR_VALUE]
    is_redundant = 1 - np.square(row_space).sum(axis=1) > _MIN_NULL_COMPONENT
    return np.asarray(variables[has_effect][is_redundant])
