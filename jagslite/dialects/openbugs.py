"""Translates the functions and distributions that OpenBUGS defines otherwise than JAGS."""

from dataclasses import replace
from typing import Any

from jagslite.data import Dataset
from jagslite.dialects.differences import convert_hypergeometric
from jagslite.errors import ModelError
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import iterate_nodes
from jagslite.language.tree import Call, ModelTree, Stochastic
from jagslite.library import registry

_REVERSIBLE_JUMP = (
    "reversible jump",
    "Give each candidate term an indicator, as in `g[j] ~ dbern(0.5)` and `b[j] <- g[j] * c[j]`.",
)
_PRIOR_REPLICATE = (
    "replicate with resampled parents",
    "Define replicates of the parents with `~`, and from them a replicate of the node.",
)
_UNSUPPORTED = {
    "co.selection": _REVERSIBLE_JUMP,
    "cubic.spline.d": _REVERSIBLE_JUMP,
    "dlike.emp": (
        "likelihood from earlier draws",
        "Fit both stages in one model, or approximate the earlier draws by a distribution.",
    ),
    "replicate.prior": _PRIOR_REPLICATE,
    "prior.p.value": _PRIOR_REPLICATE,
    "dstable": ("stable distribution", "For heavy tails, use `dt`."),
}
"""The description of each feature that is refused, and an alternative to it."""

_RELIABILITY_NAMES = (
    "dbs dburrX dburrXII dexp.power dexp.weib dext.exp dext.weib dflex.weib dgen.exp dgp.weib dgpz "
    "dgumbel dinv.gauss dinv.weib dlin.fr dlog.logis dlog.weib dlogistic.exp dweib.modified dweib3"
)
_PROPERTY_PREFIXES = ("cdf.", "pdf.", "dev.", "rel.", "haz.")
_NAMES = {"ranked", "car.normal", "eigen.vals", "gammap", "dgeom0", "dgeom1", "dtriang", "dtrap"}
_NAMES |= {*_RELIABILITY_NAMES.split(), *_UNSUPPORTED}
"""The names that OpenBUGS has, and neither JAGS nor NIMBLE."""


def find_evidence(tree: ModelTree) -> str | None:
    """Return a phrase that names the first call in `tree` that only OpenBUGS has, or None."""
    for node in iterate_nodes(tree.data + tree.model):
        if isinstance(node, Call) and _is_openbugs_call(node):
            return f"`{node.name}` on line {node.position.line}"
    return None


def translate(tree: ModelTree, data: Dataset) -> ModelTree:
    """Return `tree` in JAGS, or `tree` itself if nothing in it needs translation."""

    def translate_node(node: Any) -> Any:
        if isinstance(node, Call):
            return _translate_call(node)
        if isinstance(node, Stochastic):
            call = node.distribution
            if call.name == "dhyper" and len(call.arguments) == 4:
                return replace(node, distribution=convert_hypergeometric(call))
        return node

    return rewrite_tree(tree, translate_node)


def _is_openbugs_call(call: Call) -> bool:
    if call.name in ("rank", "df"):
        return (call.name, len(call.arguments)) in (("rank", 2), ("df", 4))
    is_openbugs_name = call.name in _NAMES or call.name.startswith(_PROPERTY_PREFIXES)
    return is_openbugs_name and not registry.is_user_defined(call.name)


def _translate_call(call: Call) -> Call:
    if call.name in _UNSUPPORTED and not registry.is_user_defined(call.name):
        description, fix = _UNSUPPORTED[call.name]
        cause = f"jagslite does not have `{call.name}`, OpenBUGS's {description}"
        raise ModelError(cause, call.position, fix)
    if call.name == "rank" and len(call.arguments) == 2:
        return replace(call, name="rank.of")
    if call.name == "df" and len(call.arguments) == 4:
        return replace(call, name="dgen.f")
    if call.name.startswith(_PROPERTY_PREFIXES) and len(call.arguments) == 5:
        return _translate_property(call)
    return call


def _translate_property(call: Call) -> Call:
    """Translate a function such as `cdf.f` or `pdf.hyper` as its distribution is translated."""
    if registry.is_user_defined(call.name):
        return call
    prefix, _, stem = call.name.partition(".")
    if stem == "hyper":
        parameters = convert_hypergeometric(replace(call, arguments=call.arguments[1:])).arguments
        return replace(call, arguments=(call.arguments[0], *parameters))
    return replace(call, name=f"{prefix}.gen.f") if stem == "f" else call
