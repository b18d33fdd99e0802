"""Dependencies between the variables of a model, by name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jagslite.graph.arrays import Relation, find_references
from jagslite.graph.order import iterate_relations
from jagslite.language import tree


def list_relations(statements: Sequence[tree.Statement]) -> list[Relation]:
    """Return the relations of `statements`, each with its enclosing loops."""
    return [Relation(index, *pair) for index, pair in enumerate(iterate_relations(statements, ()))]


def is_stochastic(relation: Relation) -> bool:
    return isinstance(relation.statement, tree.Stochastic)


def find_names(expressions: Iterable[tree.Expression], values_only: bool = False) -> set[str]:
    """Return the names in `expressions`; with `values_only`, not those under `length` or `dim`."""
    return {r.name for part in expressions for r in find_references(part, values_only)}


class Dependencies:
    """The directed graph from each variable to the variables that its relations read.

    With `values_only`, it has no edges for loop ranges, left-side indices, `length` and `dim`.
    """

    def __init__(self, relations: Iterable[Relation], values_only: bool = False) -> None:
        self.parents: dict[str, set[str]] = defaultdict(set)
        self.children: dict[str, set[str]] = defaultdict(set)
        for relation in relations:
            expressions = relation.get_right_side()
            if not values_only:
                expressions += filter(None, relation.statement.target.indices or ())
                expressions += [loop.values for loop in relation.loops]
            counters = {loop.counter for loop in relation.loops}
            for name in find_names(expressions, values_only) - counters:
                self.parents[relation.name].add(name)
                self.children[name].add(relation.name)

    def find_ancestors(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every variable that they depend on."""
        return _find_reachable(self.parents, names)

    def find_descendants(self, names: Iterable[str]) -> set[str]:
        """Return `names` and every variable that depends on them."""
        return _find_reachable(self.children, names)


def _find_reachable(edges: Mapping[str, set[str]], names: Iterable[str]) -> set[str]:
    reachable = set(names)
    stack = list(reachable)
    while stack:
        unvisited = edges.get(stack.pop(), set()) - reachable
        reachable |= unvisited
        stack += unvisited
    return reachable


def build_pruned_tree(
    text: str,
    declarations: Sequence[tree.Reference],
    data_relations: Sequence[Relation],
    model_relations: Sequence[Relation],
    names: Iterable[str],
) -> tuple[tree.ModelTree, set[str]]:
    """Return the model reduced to the ancestors of `names`, and the names of those ancestors."""
    dependencies = Dependencies([*data_relations, *model_relations])
    for declaration in declarations:
        dependencies.parents[declaration.name] |= find_names([declaration])
    required = dependencies.find_ancestors(names)
    data_block, model_block = (
        tuple(_nest_in_loops(relation) for relation in block if relation.name in required)
        for block in (data_relations, model_relations)
    )
    return tree.ModelTree(text, tuple(declarations), data_block, model_block), required


def _nest_in_loops(relation: Relation) -> tree.Statement:
    statement: tree.Statement = relation.statement
    for loop in reversed(relation.loops):
        statement = tree.Loop(loop.counter, loop.values, (statement,), loop.position)
    return statement
