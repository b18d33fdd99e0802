"""The Chinese restaurant process (Blackwell and MacQueen 1973), with two labellings of clusters.

A partition of n elements into k clusters of sizes nⱼ has the probability

    conc^k · Γ(conc) / Γ(conc + n) · ∏ⱼ Γ(nⱼ).

`dcrp.ordered` numbers the clusters in order of appearance. `dcrp` gives them distinct labels from
1 to m at random, which multiplies that probability by (m − k)! / m!. If the parameters of the m
labels are exchangeable, both define the same mixture, and only the second lets a sampler change
one element at a time freely. Partitions with more clusters than labels are excluded, and
`density.checks.support_limits` reports a posterior that this would change.
"""

import math
from dataclasses import replace

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Primitive, primitive, stack
from jagslite.ir.functions import require_nonnegative, require_zero
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library.formulas import (
    build_maximum,
    build_minimum,
    build_rounded_log,
    fold_constants,
    full_like,
)
from jagslite.library.special import lgamma, log_rising_factorial
from jagslite.library.specs import (
    INTEGER_VALUED,
    POSITIVE,
    Condition,
    DistributionSpec,
    Formula,
    Parameter,
    SupportBound,
)

_INITIAL_CLUSTER_COUNT = 5  # single-site updates merge clusters more readily than they split one


@primitive(op.ARRAY | op.DISCONTINUOUS)
def summarize_partition(result: Floats, labels: Floats) -> None:
    """Write the number of distinct `labels`, and Σⱼ log Γ(nⱼ) over their counts."""
    result[0] = result[1] = 0.0
    counts = np.zeros(len(labels))
    for label in labels:
        if not 1.0 <= label <= len(labels):
            result[0] = result[1] = math.nan
            return
        counts[int(label) - 1] += 1.0
    for count in counts:
        if count > 0.0:
            result[0] += 1.0
            result[1] += math.lgamma(count)


def _build_density(x: Expr, conc: Expr, label_count: Expr | None) -> Expr:
    summary = fold_constants(summarize_partition(x.pack_vector(), shape=(2,)), x)
    cluster_count = summary[:, 0]
    density = cluster_count * build_rounded_log(conc) + summary[:, 1]
    density -= log_rising_factorial(conc, float(x.shape[1]))
    if label_count is None:
        return density
    return density + lgamma(label_count - cluster_count + 1.0) - lgamma(label_count + 1.0)


def _require_order_of_appearance(x: Expr, *_: Expr) -> Expr:
    previous_maxima = [full_like(x[:, 0], 0.0)]
    for index in range(x.shape[1] - 1):
        previous_maxima.append(build_maximum(previous_maxima[-1], x[:, index]))
    return require_nonnegative(stack(previous_maxima) + 1.0 - x)


def _build_support_point(conc: Expr, m: Expr) -> Expr:
    return build_minimum(m, 1.0 + np.arange(m.shape[1], dtype=float) % _INITIAL_CLUSTER_COUNT)


@jit_helper
def _fill_ordered_labels(rng: np.random.Generator, result: Floats, conc: float, m: float) -> None:
    """Write a draw of the process, conditional on at most `m` clusters. Invalid input gives NaN.

    Element i opens a cluster with probability conc/(conc + i), independently of the others.
    """
    n = len(result)
    for i in range(n):
        result[i] = math.nan
    if not (0.0 < conc < math.inf and 1.0 <= m <= n):
        return
    # The log probability that the elements from i on open fewer than r clusters, at [i, r].
    log_fits = np.zeros((n + 1, int(m) + 1))
    log_fits[:, 0] = -math.inf
    for i in range(n - 1, 0, -1):
        for r in range(1, int(m) + 1):
            opens, joins = math.log(conc) + log_fits[i + 1, r - 1], math.log(i) + log_fits[i + 1, r]
            log_fits[i, r] = np.logaddexp(opens, joins) - math.log(conc + i)
    result[0], cluster_count = 1.0, 1
    for i in range(1, n):
        r = int(m) - cluster_count + 1
        if rng.random() < conc / (conc + i) * math.exp(log_fits[i + 1, r - 1] - log_fits[i, r]):
            cluster_count += 1
            result[i] = cluster_count
        else:
            result[i] = result[int(rng.random() * i)]


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=1.0)
def _draw_ordered_labels(rng: np.random.Generator, result: Floats, conc: Floats, m: Floats) -> None:
    _fill_ordered_labels(rng, result, conc[0], m[0])


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=1.0)
def _draw_random_labels(rng: np.random.Generator, result: Floats, conc: Floats, m: Floats) -> None:
    _fill_ordered_labels(rng, result, conc[0], m[0])
    if result[0] == 1.0:
        labels = np.zeros(int(m[0]))
        for k in range(len(labels)):  # a Fisher-Yates shuffle
            other = int(rng.random() * (k + 1))
            labels[k], labels[other] = labels[other], k + 1.0
        for i in range(len(result)):
            result[i] = labels[int(result[i]) - 1]


def _make_draw(operation: Primitive) -> Formula:
    return lambda allocate_ids, conc, m: operation(allocate_ids(), conc, m[:, 0], shape=m.shape[1:])


_LABEL_LIMIT = Parameter("m", "largest label", POSITIVE + INTEGER_VALUED, rank=1)

ORDERED_LABELS = DistributionSpec(
    "dcrp.ordered",
    "Clusters of a Chinese restaurant process, numbered in order of appearance",
    (Parameter("conc", "concentration", POSITIVE), _LABEL_LIMIT),
    lambda x, conc, m: _build_density(x, conc, None),
    support_point=_build_support_point,
    draw=_make_draw(_draw_ordered_labels),
    parameter_conditions=(
        Condition("the elements of m must be equal", lambda conc, m: require_zero(m - m[:, :1])),
        Condition(
            "m must not exceed its length", lambda conc, m: require_nonnegative(m.shape[1] - m)
        ),
    ),
    rank=1,
    discrete=True,
    low=1.0,
    upper_bound=SupportBound("must not exceed m", lambda conc, m: m),
    latent_conditions=(
        Condition("labels must first appear in the order 1, 2, ...", _require_order_of_appearance),
    ),
)

EXCHANGEABLE_LABELS = replace(
    ORDERED_LABELS,
    name="dcrp",
    meaning="Clusters of a Chinese restaurant process, labelled at random from 1 to m",
    log_density=lambda x, conc, m: _build_density(x, conc, m[:, 0]),
    draw=_make_draw(_draw_random_labels),
    latent_conditions=(),
)
