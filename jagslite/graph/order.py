"""List the relations of a block, and sort their variables topologically."""

from collections.abc import Iterator, Mapping, Sequence

from jagslite.graph.arrays import Relation, find_references
from jagslite.language import tree


def iterate_relations(
    statements: Sequence[tree.Statement], loops: tuple[tree.Loop, ...]
) -> Iterator[tuple[tree.Relation, tuple[tree.Loop, ...]]]:
    for statement in statements:
        if isinstance(statement, tree.Loop):
            yield from iterate_relations(statement.body, (*loops, statement))
        elif isinstance(statement, tree.Relation):
            yield statement, loops


def _iterate_parents(by_name: Mapping[str, list[Relation]], name: str) -> Iterator[str]:
    """Yield the defined names whose values the relations of `name` read."""
    for relation in by_name[name]:
        counters = {loop.counter for loop in relation.loops}
        for part in relation.get_right_side():
            for reference in find_references(part, values_only=True):
                if reference.name in by_name and reference.name not in counters:
                    yield reference.name


def sort_topologically(by_name: Mapping[str, list[Relation]]) -> tuple[list[str], set[str]]:
    """Return the defined names, parents first, and a superset of those that lie on a cycle."""
    parents = {name: list(_iterate_parents(by_name, name)) for name in by_name}
    ordered: dict[str, None] = {}
    cycle_names: set[str] = set()  # at least one name of each cycle
    for root in list(by_name):
        path = {} if root in ordered else {root: iter(parents[root])}
        while path:
            name = next(reversed(path))
            parent = next(path[name], None)
            if parent is None:
                ordered[path.popitem()[0]] = None
            elif parent in path:
                cycle_names.add(parent)
            elif parent not in ordered:
                path[parent] = iter(parents[parent])
    if not cycle_names:
        return list(ordered), cycle_names
    ancestors, pending = set(cycle_names), list(cycle_names)
    while pending:
        unvisited = set(parents[pending.pop()]) - ancestors
        ancestors |= unvisited
        pending += unvisited
    for name in ordered:  # a parent precedes its child, unless it is in `cycle_names` already
        if name in ancestors and not cycle_names.isdisjoint(parents[name]):
            cycle_names.add(name)
    return list(ordered), cycle_names
