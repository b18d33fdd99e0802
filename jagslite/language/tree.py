"""The syntax tree of a model. Every node records its position in the text."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from jagslite.errors import Position

INVERSE_LINKS = {"log": "exp", "logit": "ilogit", "probit": "phi", "cloglog": "icloglog"}


@dataclass(slots=True, eq=False)
class Number:
    value: float
    position: Position


@dataclass(slots=True, eq=False)
class Reference:
    """`x` (indices is None) or `x[i, ]` (an empty index is None)."""

    name: str
    indices: "tuple[Expression | None, ...] | None"
    position: Position


@dataclass(slots=True, eq=False)
class Call:
    """A function or an operator, named as written: `+`, `:`, `%*%`, `!`.

    `**` is named `^`, and `-` with one argument is negation. `argument_names` is empty if no
    argument is named, and otherwise has one entry for each argument. An indexed expression
    `(value)[i, ]` is the operator `[`, applied to `value` and to a `Reference` with an empty name
    that holds the indices.
    """

    name: str
    arguments: "tuple[Expression, ...]"
    position: Position
    argument_names: tuple[str | None, ...] = ()


Expression: TypeAlias = Number | Reference | Call


@dataclass(slots=True, eq=False)
class Deterministic:
    """`target <- value`. A link on the left is stored as its inverse, applied to `value`."""

    target: Reference
    value: Expression


@dataclass(slots=True, eq=False)
class Bounds:
    """`T(lower, upper)` or `I(lower, upper)`."""

    kind: Literal["T", "I"]
    lower: Expression | None
    upper: Expression | None
    position: Position


@dataclass(slots=True, eq=False)
class Stochastic:
    """`target ~ distribution`, with bounds if any. `link` is the left side of `log(target) ~`."""

    target: Reference
    distribution: Call
    bounds: Bounds | None
    link: Call | None = None


@dataclass(slots=True, eq=False)
class Loop:
    counter: str
    values: Expression
    body: "tuple[Statement, ...]"
    position: Position


@dataclass(slots=True, eq=False)
class FunctionDefinition:
    """OpenBUGS's `F(x) <- value` or `D(C[i], t) <- value`. A dialect translates it away."""

    head: Call
    value: Expression


@dataclass(slots=True, eq=False)
class Conditional:
    """NIMBLE's `if (condition) body else alternative`. A dialect translates it away."""

    condition: Expression
    body: "tuple[Statement, ...]"
    alternative: "tuple[Statement, ...]"
    position: Position


Relation: TypeAlias = Deterministic | Stochastic
Statement: TypeAlias = Relation | Loop | FunctionDefinition | Conditional


@dataclass(slots=True, eq=False)
class ModelTree:
    """A complete model file. The indices of a declaration are its dimensions.

    `is_jags_syntax` is true if the parser has seen none of the constructs that `extensions` lists.
    `repairs` describes the irregular text that was read as OpenBUGS reads it, in phrases such as
    "`< -` on line 3". `nimble_wrapper` is the position of a surrounding `nimbleCode( )`.
    """

    text: str
    declarations: tuple[Reference, ...]
    data: tuple[Statement, ...]
    model: tuple[Statement, ...]
    is_jags_syntax: bool = False
    repairs: tuple[str, ...] = ()
    nimble_wrapper: Position | None = None
