"""One pass over a syntax tree, after which an ordinary JAGS model needs no other."""

import re
from typing import NamedTuple

from jagslite.errors import Position
from jagslite.language.tree import (
    Call,
    Deterministic,
    Expression,
    Loop,
    ModelTree,
    Reference,
    Statement,
    Stochastic,
)

_FAMILIES = (
    "norm t nt logis dexp unif beta normmix flat loglik lnorm gamma exp chisqr chisq nchisqr "
    "nchisq gen.gamma ggamma weib weibull par f scaled.gamma bern bin binom pois negbin nbinom "
    "gampois betabin betabinom cat ordered.logit ordered.probit mstate pick mnorm mnorm.vcov mt "
    "wish scaled.wishart dirch dirich multi multinom sample rw1 interval round sum"
)
_FUNCTIONS = (
    "+ - * / ^ : %% %/% %*% < <= > >= == != && || ! pow abs sqrt exp log logit ilogit probit phi "
    "cloglog icloglog loggam logfact round trunc floor ceiling ceil step equals ifelse sin cos tan "
    "arcsin asin arccos acos arctan atan sinh cosh tanh arcsinh asinh arccosh acosh arctanh atanh "
    "sum prod max min mean sd c sort order rep inprod interp.lin t inverse logdet mexp length dim"
)
_NEUTRAL_NAMES = frozenset(_FUNCTIONS.split()).union(
    prefix + family for family in _FAMILIES.split() for prefix in ("d", "p", "q", "logdensity.")
)
"""Names that no translator changes, unless their arguments are named."""

_ARITHMETIC = re.compile(r"[^A-Za-z:\[].*")  # the name of an operator other than `:` and `[`


class Survey(NamedTuple):
    """What decides whether a tree needs translation.

    `calls` has the first position of each function and distribution. `has_range_operand` says
    whether a range is an operand, as in `1:n - 1`, and `is_neutral` that no translator applies.
    """

    calls: dict[str, Position]
    censoring: list[Position]  # of each `I(,)` and `C(,)`
    has_range_operand: bool
    is_neutral: bool


def survey_tree(tree: ModelTree) -> Survey:
    calls: dict[str, Position] = {}
    censoring, has_range_operand = [], False
    is_neutral = tree.is_jags_syntax and not tree.nimble_wrapper
    nodes: list[Statement | Expression | None] = [*tree.declarations, *tree.data, *tree.model]
    for node in nodes:  # children are appended during iteration
        if type(node) is Reference:
            nodes += node.indices or ()
        elif type(node) is Call:
            calls.setdefault(node.name, node.position)
            if node.name == "df" and len(node.arguments) == 4:  # JAGS's has two parameters
                is_neutral = False
            for argument in node.arguments:
                if type(argument) is Call and argument.name == ":":
                    has_range_operand |= bool(_ARITHMETIC.match(node.name))
            nodes += node.arguments
        elif type(node) is Deterministic:
            nodes += node.target, node.value
        elif type(node) is Stochastic:
            nodes += node.target, node.distribution
            if node.bounds:
                nodes += node.bounds.lower, node.bounds.upper
                censoring += [node.bounds.position] * (node.bounds.kind == "I")
        elif type(node) is Loop:
            nodes += node.values, *node.body
    is_neutral &= _NEUTRAL_NAMES.issuperset(calls)
    return Survey(calls, censoring, has_range_operand or not tree.is_jags_syntax, is_neutral)
