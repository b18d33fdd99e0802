"""OpenBUGS's functions of the order of a vector's elements."""

from jagslite.ir.expr import Expr
from jagslite.library.arrays import sort
from jagslite.library.formulas import fold_constants, get_element, less_equal
from jagslite.library.shapes import reshape_to_rank
from jagslite.library.specs import declare_function


def _reshape_arguments(name: str, v: Expr, s: Expr) -> tuple[Expr, Expr]:
    return (
        reshape_to_rank(v, 1, f"the first argument of {name}"),
        reshape_to_rank(s, 0, f"the second argument of {name}"),
    )


def _build_order_statistic(v: Expr, s: Expr) -> Expr:
    v, s = _reshape_arguments("ranked", v, s)
    return get_element(fold_constants(sort(v.pack_vector(), shape=v.shape[1:]), v), s)


def _build_element_rank(v: Expr, s: Expr) -> Expr:
    v, s = _reshape_arguments("rank", v, s)
    return less_equal(v, get_element(v, s)[:, None]).sum()


FUNCTIONS = (
    declare_function("ranked", "v, s", "The s-th smallest element", _build_order_statistic),
    declare_function(
        "rank.of",
        "v, s",
        "The number of elements that are at most v[s]; OpenBUGS's rank(v, s)",
        _build_element_rank,
    ),
)
