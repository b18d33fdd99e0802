"""The constructs that the grammar accepts beyond JAGS's, which a dialect must translate away.

These are OpenBUGS's function definitions, and NIMBLE's named arguments, `if` statements, indexed
expressions, operators `&` and `|`, and links on the left of `~`.
"""

from jagslite.errors import ModelSyntaxError
from jagslite.language.traversal import iterate_nodes
from jagslite.language.tree import Call, Conditional, FunctionDefinition, ModelTree, Stochastic

IFELSE_HINT = "Choose between values with `ifelse(condition, a, b)`, or split the loop in two."
EXTENDED_OPERATORS = {
    "[": ("only a name can be indexed", "Give the value a name, then index that."),
    "&": ("`&` is not an operator", "Write `&&`."),
    "|": ("`|` is not an operator", "Write `||`."),
}
"""The cause and the fix of the error that each of NIMBLE's operators is in JAGS."""


def build_random_link_error(left_side: Call) -> ModelSyntaxError:
    return ModelSyntaxError(
        "only a node is allowed on the left of `~`, not a function of one",
        left_side.position,
        "Name the transformed value: `z <- log(y)` and `z ~ ...`. Indices take square brackets.",
    )


def validate_jags_syntax(tree: ModelTree) -> None:
    """Raise `ModelSyntaxError` at the first construct in `tree` that JAGS does not have."""
    if tree.is_jags_syntax:
        return
    for node in iterate_nodes(tree.data + tree.model):
        if isinstance(node, FunctionDefinition):
            raise ModelSyntaxError(
                f"`{node.head.name}` is not allowed on the left of `<-`",
                node.head.position,
                "Only the links log, logit, probit and cloglog are. "
                f"If `{node.head.name}` is an array, index it with square brackets.",
            )
        if isinstance(node, Stochastic) and node.link:
            raise build_random_link_error(node.link)
        if isinstance(node, Conditional):
            raise ModelSyntaxError("there is no `if` in a JAGS model", node.position, IFELSE_HINT)
        if isinstance(node, Call) and node.name in EXTENDED_OPERATORS:
            cause, fix = EXTENDED_OPERATORS[node.name]
            raise ModelSyntaxError(cause, node.position, fix)
        if isinstance(node, Call) and node.argument_names:
            name = next(filter(None, node.argument_names))
            raise ModelSyntaxError(
                f"arguments cannot be named in a JAGS model, as `{name} =` is",
                node.position,
                "Give them by position, in the order of BUGS. To compare, write `==`.",
            )
