"""The variables that an additional move may change, and the coordinates that it must refresh."""

from collections.abc import Iterable

import numpy as np

from jagslite.density.transform import Transform
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.planner.state import PlannerState, SamplerKind

# These kernels read their variables from the chain's state, and keep nothing derived from them.
_STATELESS_KINDS = SamplerKind.GAUSSIAN, SamplerKind.CONJUGATE


def find_transforms(kernels: Iterable[TransitionKernel]) -> list[Transform]:
    """Return the distinct transforms that `kernels` hold in their `transform` field, in order."""
    transforms = (getattr(kernel, "transform", None) for kernel in kernels)
    return list(dict.fromkeys(each for each in transforms if each is not None))


def find_movable_variables(state: PlannerState, includes_discrete: bool = False) -> Ints:
    """Return the chain variables whose kernels keep no state but coordinates of a transform."""
    dag, variables = state.dag, state.chain_variables
    kinds = (*_STATELESS_KINDS, SamplerKind.ENUMERATION) if includes_discrete else _STATELESS_KINDS
    parts = [transform.variables for transform in find_transforms(state.kernels)]
    parts += [each.variables for each in state.assignments if each.kind in kinds]
    variables = variables[dag.build_mask(np.concatenate([NO_NODES, *parts]))[variables]]
    return variables if includes_discrete else variables[dag.is_integer[variables] == 0]
