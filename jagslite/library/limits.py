"""The numerical limits that remain in log densities, so that a run can check its draws.

Beyond a limit the density is undefined or inaccurate. A posterior that approaches one would be
truncated or distorted, and so must be reported as an error.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.operation import Operation
from jagslite.ir.refs import are_nodes
from jagslite.jit.pointers import Ints
from jagslite.library import special
from jagslite.library.detection_integrals import MAX_POINT_COUNT, record_point_count
from jagslite.library.distribution_batch import truncation_normalizer
from jagslite.library.logistic_normal import MAX_SCALE, limited_scale
from jagslite.library.special import MAX_ALGEBRAIC_SIZE
from jagslite.library.tails import MAX_NONCENTRALITY, log_noncentral_chi_square


class NumericalLimit(NamedTuple):
    """The absolute values of the nodes `refs` must stay below `limit`."""

    refs: Ints
    limit: float
    description: str  # a noun phrase that names the quantity and its largest supported value


class _LimitedOperation(NamedTuple):
    operations: tuple[Operation, ...]
    operand_index: int | None  # None if the result is limited
    limit: float
    description: str


_LIMITED_OPERATIONS = (
    _LimitedOperation(
        (special.limited_loggam, special.loggam, special.logfact),
        None,
        math.lgamma(MAX_ALGEBRAIC_SIZE),
        f"a shape or count in a log-gamma term, which is accurate up to {MAX_ALGEBRAIC_SIZE:g}",
    ),
    _LimitedOperation(
        (special.limited_size,),
        None,
        MAX_ALGEBRAIC_SIZE,
        f"the size r of dnegbin, which is accurate up to {MAX_ALGEBRAIC_SIZE:g} unless the "
        "probability is written as r / (r + mu)",
    ),
    _LimitedOperation(
        (truncation_normalizer,),
        None,
        MAX_ALGEBRAIC_SIZE,
        "the log probability of a truncation interval, which is accurate down to "
        f"{-MAX_ALGEBRAIC_SIZE:g}",
    ),
    _LimitedOperation(
        (special.log_rising_factorial,),
        0,
        1e300,
        "a size, shape or number of degrees of freedom, which overflows near 1e+308",
    ),
    _LimitedOperation(
        (log_noncentral_chi_square,),
        2,
        MAX_NONCENTRALITY,
        f"the noncentrality of dnchisqr, which is supported up to {MAX_NONCENTRALITY:g}",
    ),
    _LimitedOperation(
        (limited_scale,),
        None,
        MAX_SCALE,
        "the standard deviation of an integrated effect on the logit scale, which is supported up "
        f"to {MAX_SCALE:g}",
    ),
    _LimitedOperation(
        (record_point_count,),
        0,
        MAX_POINT_COUNT,
        "the number of grid points over which activity centres are integrated, which grows as the "
        f"detection scale shrinks and is supported up to {MAX_POINT_COUNT:g}",
    ),
)


def find_limited_nodes(dag: ExpressionGraph, roots: Ints | None = None) -> list[NumericalLimit]:
    """Return the limits on the nodes of `dag`, or only on those that `roots` are computed from.

    Pass the refs of the sampled log density as `roots`: a term that a rewrite has replaced stays
    in the graph, but no longer limits the posterior.
    """
    codes = dag.code[: len(dag)]
    if roots is not None:
        codes = np.where(dag.mark_ancestors(roots)[:-1], codes, -1)
    present_codes = set(np.flatnonzero(np.bincount(codes + 1)) - 1)
    limits = []
    for operations, operand_index, limit, description in _LIMITED_OPERATIONS:
        limited_codes = [item.code for item in operations if item.code in present_codes]
        if not limited_codes:
            continue
        refs = np.flatnonzero(np.isin(codes, limited_codes))
        if operand_index is not None:
            refs = np.unique(dag.get_operands(refs, operand_index))
            refs = refs[are_nodes(refs)]
        if len(refs):
            limits.append(NumericalLimit(refs, limit, description))
    return limits
