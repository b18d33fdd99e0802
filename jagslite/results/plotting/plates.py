"""A model as a diagram: one node per variable, inside the plates of its loops.

Lengths are in inches, with y growing downwards.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from jagslite.language import format_expression
from jagslite.language.tree import (
    Call,
    Deterministic,
    Expression,
    Loop,
    ModelTree,
    Reference,
    Relation,
    Statement,
)

Kind: TypeAlias = Literal["stochastic", "observed", "deterministic", "data"]

_HORIZONTAL_GAP, _VERTICAL_GAP = 0.3, 0.45
_PADDING, _CAPTION_HEIGHT = 0.18, 0.16
_LETTER_WIDTH = 0.085
_MAX_ROW_WIDTH = 14


@dataclass(eq=False)
class Box:
    """A rectangle, given by its top left corner and its size."""

    label: str
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = 0

    @property
    def center(self) -> complex:
        return complex(self.x + self.width / 2, self.y + self.height / 2)


@dataclass(eq=False)
class Node(Box):
    kind: Kind = "data"
    distribution: str = ""
    parents: "list[Node]" = field(default_factory=list)


@dataclass(eq=False)
class Plate(Box):
    members: "list[Node | Plate]" = field(default_factory=list)


def iterate_items(item: Node | Plate) -> Iterator[Node | Plate]:
    """Yield `item` and, recursively, its members."""
    yield item
    if isinstance(item, Plate):
        for member in item.members:
            yield from iterate_items(member)


def list_nodes(item: Node | Plate) -> list[Node]:
    return [each for each in iterate_items(item) if isinstance(each, Node)]


def build_diagram(tree: ModelTree, observed: Collection[str]) -> Plate:
    """Return the laid-out diagram of `tree`, as one unlabelled root plate."""
    relations = list(_iterate_relations(tree.model, ()))
    nodes: dict[str, Node] = {}
    loops_by_name: dict[str, Sequence[Loop]] = {}
    # A variable that several relations define is shown by its most deeply nested one.
    for relation, loops in sorted(relations, key=lambda pair: len(pair[1])):
        name = relation.target.name
        node = nodes.setdefault(name, Node(name, kind="deterministic"))
        loops_by_name[name] = loops
        if not isinstance(relation, Deterministic):
            node.kind = "observed" if name in observed else "stochastic"
            node.distribution = relation.distribution.name
    for relation, loops in relations:
        child = nodes[relation.target.name]
        for reference in _iterate_inputs(relation):
            if any(loop.counter == reference.name for loop in loops):
                continue
            parent = nodes.setdefault(reference.name, Node(reference.name))
            used = {each.name for each in _iterate_references(reference)}
            indexing_loops = [loop for loop in loops if loop.counter in used]
            if parent.kind == "data" and len(indexing_loops) >= len(
                loops_by_name.get(parent.label, ())
            ):
                loops_by_name[parent.label] = indexing_loops
            if parent not in child.parents:
                child.parents.append(parent)

    root = Plate("")
    plates: dict[tuple[str, ...], Plate] = {(): root}
    for name, node in nodes.items():
        path: tuple[str, ...] = ()
        for loop in loops_by_name[name]:
            outer, path = plates[path], (*path, format_expression(loop.values))
            if path not in plates:
                plates[path] = Plate(f"{loop.counter} in {path[-1]}")
                outer.members.append(plates[path])
        plates[path].members.append(node)
    _compute_layout(root)
    return root


def _iterate_relations(
    statements: Sequence[Statement], loops: tuple[Loop, ...]
) -> Iterator[tuple[Relation, tuple[Loop, ...]]]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield from _iterate_relations(statement.body, (*loops, statement))
        elif isinstance(statement, Relation):
            yield statement, loops


def _iterate_inputs(relation: Relation) -> Iterator[Reference]:
    if isinstance(relation, Deterministic):
        return _iterate_references(relation.value)
    bounds = (relation.bounds.lower, relation.bounds.upper) if relation.bounds else ()
    return _iterate_references(relation.distribution, *bounds)


def _iterate_references(*expressions: Expression | None) -> Iterator[Reference]:
    """Yield the references in `expressions`, except those that only give a size."""
    stack = list(reversed(expressions))
    while stack:
        expression = stack.pop()
        if isinstance(expression, Reference):
            yield expression
            stack += reversed(expression.indices or ())
        elif isinstance(expression, Call) and expression.name not in (":", "length", "dim"):
            stack += reversed(expression.arguments)


def _compute_layout(item: Node | Plate) -> None:
    """Set the size of `item` and the positions of its members, with its corner at the origin."""
    if isinstance(item, Node):
        letters = max(len(item.label), 0.75 * len(item.distribution))
        margin, item.height = (0.38, 0.52) if item.distribution else (0.22, 0.32)
        item.width = letters * _LETTER_WIDTH + margin
        return
    for member in item.members:
        _compute_layout(member)
    rows = _assign_rows(item.members)
    inner = max([*map(_compute_row_width, rows), 0.8 * _LETTER_WIDTH * len(item.label)])
    y = _PADDING
    for row in rows:
        x, height = (
            _PADDING + (inner - _compute_row_width(row)) / 2,
            max(each.height for each in row),
        )
        for member in row:
            _translate_item(member, x, y + (height - member.height) / 2)
            x += member.width + _HORIZONTAL_GAP
        y += height + _VERTICAL_GAP
    item.width = inner + 2 * _PADDING
    item.height = max(y - _VERTICAL_GAP, 0) + _PADDING + _CAPTION_HEIGHT
    _reduce_crossings(rows)


def _compute_row_width(row: Sequence[Box]) -> float:
    return sum(member.width + _HORIZONTAL_GAP for member in row) - _HORIZONTAL_GAP


def _translate_item(item: Node | Plate, dx: float, dy: float) -> None:
    for each in iterate_items(item):
        each.x += dx
        each.y += dy


def _assign_rows(members: Sequence[Node | Plate]) -> list[list[Node | Plate]]:
    """Return `members` in rows from the top, each just above the highest of its children."""
    member_by_node = {node: member for member in members for node in list_nodes(member)}
    children: dict[Node | Plate, set[Node | Plate]] = {member: set() for member in members}
    for node, member in member_by_node.items():
        for parent in node.parents:
            if member_by_node.get(parent, member) is not member:
                children[member_by_node[parent]].add(member)
    rows: list[list[Node | Plate]] = []
    while children:
        # A recurrence is a cycle. Break it at the last member of minimum out-degree.
        ready = [member for member, successors in children.items() if not successors]
        ready = ready or [min(reversed(children), key=lambda member: len(children[member]))]
        children = {
            m: successors.difference(ready) for m, successors in children.items() if m not in ready
        }
        rows.append([])
        for member in ready:
            if rows[-1] and _compute_row_width([*rows[-1], member]) > _MAX_ROW_WIDTH:
                rows.append([])
            rows[-1].append(member)
    return rows[::-1]


def _reduce_crossings(rows: Sequence[list[Node | Plate]]) -> None:
    """Order each of `rows`, from the bottom up, by the mean position of its members' children."""
    child_positions: dict[Node, list[float]] = {}

    def compute_barycenter(member: Node | Plate) -> float:
        positions = [x for node in list_nodes(member) for x in child_positions.get(node, ())]
        return sum(positions) / len(positions) if positions else member.center.real

    for row in reversed(rows):
        x = row[0].x
        for member in sorted(row, key=compute_barycenter):
            _translate_item(member, x - member.x, 0)
            x += member.width + _HORIZONTAL_GAP
        for node in (node for member in row for node in list_nodes(member)):
            for parent in node.parents:
                child_positions.setdefault(parent, []).append(node.center.real)
