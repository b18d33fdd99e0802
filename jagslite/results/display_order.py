"""The order in which a fit shows its nodes: top-level parameters first, latent states last."""

from collections.abc import Mapping

from jagslite.language.tree import ModelTree
from jagslite.results.plotting.plates import Node, build_diagram, list_nodes

MAX_PRINTED_ROWS = 200  # apart from those of small monitors
MAX_SMALL_SIZE = 20  # a monitor with at most this many elements is never abridged


def order_monitors(sizes: Mapping[str, int], tree: ModelTree | None) -> list[str]:
    """Return the monitors in `sizes`, which gives their numbers of elements, in display order.

    Top-level parameters and small functions of them come first, and small monitors precede large
    ones. Those that are too large to print come last. Ties keep their order.
    """
    nodes = list_nodes(build_diagram(tree, ())) if tree and len(sizes) > 1 else []
    top_level = {node.label: node for node in _find_top_level_nodes(nodes)}

    def compute_sort_key(monitor: str) -> tuple[bool, ...]:
        node = top_level.get(monitor.partition("[")[0].strip())
        is_large = sizes[monitor] > MAX_SMALL_SIZE
        is_parameter = node is not None and (node.kind == "stochastic" or not is_large)
        return sizes[monitor] > MAX_PRINTED_ROWS, not is_parameter, is_large

    return sorted(sizes, key=compute_sort_key)


def _find_top_level_nodes(nodes: list[Node]) -> set[Node]:
    """Return the `nodes` that have at most one `~` variable on any path to them."""
    children: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for parent in node.parents:
            children[parent].append(node)

    def find_descendants(sources: set[Node]) -> set[Node]:
        descendants: set[Node] = set()
        while sources := {child for node in sources for child in children[node]} - descendants:
            descendants |= sources
        return descendants

    stochastic = {node for node in nodes if node.kind == "stochastic"}
    latent = stochastic & find_descendants(stochastic)
    return set(nodes) - latent - find_descendants(latent)
