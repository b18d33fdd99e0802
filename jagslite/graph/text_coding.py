"""Chooses the numbers that text columns stand for, from how the model uses each column."""

from collections.abc import Mapping, Sequence

from jagslite.data.categories import decode_booleans, get_boolean_labels, recode_entry
from jagslite.data.dataset import Dataset, Entry, TextLabels
from jagslite.errors import DataError
from jagslite.graph.category_uses import CategoryUses, Use, UseKind
from jagslite.language import format_expression
from jagslite.language.tree import ModelTree

_MAX_LISTED_LABELS = 8
_Uses = Mapping[str, Sequence[Use]]


def resolve_text_coding(tree: ModelTree, dataset: Dataset) -> Dataset:
    """Return `dataset` with its text and Boolean columns coded as the model `tree` uses them.

    - Boolean columns (T/F, TRUE/FALSE, yes/no) become 0 and 1 without labels. As an index or a
      categorical response they become 1 and 2, with labels.
    - Columns that index one axis, or are compared with each other, share codes and labels.
    - Text that indexes a labelled axis, such as a pandas index, takes the order of its labels.
    - Explicit categories (a Categorical, an Enum, an R factor) keep their codes.

    The result has no `TextLabels` and no `boolean_names`, so resolving it again changes nothing.
    `dataset` is not modified.

    Raises `DataError` if other text is used as a number, if a Boolean column is used both as an
    index and as a number, or if explicit categories that must share codes do not.
    """
    names = [n for n in dataset.values if n in dataset.labels or n in dataset.boolean_names]
    if not names:
        return dataset
    analysis = CategoryUses(tree, names)
    resolved = dataset.copy()
    for group in analysis.get_groups():
        entries = {name: dataset.get_entry(name) for name in group}
        orders = [
            labels
            for name, axes in dataset.axis_labels.items()
            for dimension, labels in enumerate(axes)
            if labels and analysis.is_indexed_by((name, dimension), group[0])
        ]
        for name, coded in _resolve_group(entries, analysis.uses, orders).items():
            entry = entries[name]._replace(values=coded.values, labels=coded.labels)
            resolved.set_entry(name, entry._replace(is_boolean=coded.is_boolean))
    return resolved


def _resolve_group(
    entries: Mapping[str, Entry], uses: _Uses, orders: Sequence[tuple[str, ...]]
) -> dict[str, Entry]:
    """Return the coded `entries` of one group of columns that must share codes.

    `orders` has the labels of each labelled axis that the group indexes.
    """
    explicit = {name: entry for name, entry in entries.items() if _is_explicit(entry)}
    boolean_labels = [get_boolean_labels(entry) for entry in entries.values()]
    if not explicit and all(boolean_labels):
        return _resolve_boolean_group(entries, uses)

    labels = _find_common_labels(explicit, uses)
    for name, entry in entries.items():
        if name not in explicit:
            _check_text_uses(name, entry, uses[name], has_explicit_order=bool(explicit))
    if not explicit:
        column_labels = (entry.labels or get_boolean_labels(entry) for entry in entries.values())
        labels = tuple(sorted({label for part in column_labels for label in part or ()}))
        labels = next((order for order in orders if set(labels) <= set(order)), labels)
    _check_compared_columns_overlap(entries, uses)
    coded = dict(explicit)
    for name, entry in entries.items():
        if name not in explicit:
            coded[name] = recode_entry(entry, labels)
            labels = coded[name].labels or ()
    for name in entries.keys() - explicit.keys():
        _check_compared_constants(name, labels, uses[name])
    return {name: Entry(entry.values, labels) for name, entry in coded.items()}


def _is_explicit(entry: Entry) -> bool:
    return entry.labels is not None and not isinstance(entry.labels, TextLabels)


def _resolve_boolean_group(entries: Mapping[str, Entry], uses: _Uses) -> dict[str, Entry]:
    code_uses, number_uses = [], []
    for name, entry in entries.items():
        for use in uses[name]:
            if use.kind in (UseKind.INDEX, UseKind.ORDINAL_RESPONSE):
                code_uses.append((name, use))
            elif use.kind is not UseKind.EQUALS_CODE and use.constant != 2:
                number_uses.append((name, use))
            elif entry.labels:  # a comparison with a code; True and False stay numbers there
                code_uses.append((name, use))
    if not code_uses:
        return {name: _convert_to_numbers(entry) for name, entry in entries.items()}

    code_name, code_use = code_uses[0]
    labels = get_boolean_labels(entries[code_name])
    assert labels
    if number_uses:
        name, use = number_uses[0]
        raise DataError(
            f"`{name}` is used here as a number ({labels[0]} = 0, {labels[1]} = 1), but on line "
            f"{code_use.expression.position.line} "
            f"`{format_expression(code_use.expression)}` is used as a "
            f"category ({_format_codes(labels)})",
            use.expression.position,
            f"Write `{format_expression(code_use.expression)} + 1` "
            f"there, so that `{code_name}` is always "
            "0 or 1.",
        )
    return {name: recode_entry(entry, labels) for name, entry in entries.items()}


def _convert_to_numbers(entry: Entry) -> Entry:
    values = decode_booleans(entry)
    assert values is not None
    return Entry(values)


def _find_common_labels(explicit: Mapping[str, Entry], uses: _Uses) -> tuple[str, ...]:
    """Return the longest labels of the `explicit` columns, of which the others must be prefixes."""
    labels = {name: entry.labels or () for name, entry in explicit.items()}
    longest = max(labels, key=lambda name: len(labels[name]), default="")
    for name, column_labels in labels.items():
        if column_labels != labels[longest][: len(column_labels)]:
            union = list(dict.fromkeys([*labels[longest], *column_labels]))
            candidates = [*uses[name], *uses[longest]]
            use = next((use for use in candidates if use.kind is not UseKind.NUMBER), None)
            raise DataError(
                f"`{name}` and `{longest}` must share their codes, but `{name}` has "
                f"{_format_codes(column_labels)} and `{longest}` has "
                f"{_format_codes(labels[longest])}",
                use.expression.position if use else None,
                f"Give both the same categories, as in `pandas.Categorical({name}, categories="
                f"{_format_list(union)})` or R's `factor({name}, levels = ...)`, or pass both as "
                "text.",
            )
    return labels.get(longest, ())


def _check_text_uses(
    name: str, entry: Entry, uses: Sequence[Use], has_explicit_order: bool
) -> None:
    """Raise `DataError` if the model depends on the size or the order of alphabetical codes."""
    roles = {
        UseKind.NUMBER: "as a number",
        UseKind.RESPONSE: "as the response of a distribution that is not categorical",
    }
    if not has_explicit_order:
        roles[UseKind.ORDINAL_RESPONSE] = "as an ordered response"
    labels = entry.labels or get_boolean_labels(entry) or ()
    for use in uses:
        if use.kind in roles:
            mapping = _join_items([f"{label!r}: ..." for label in labels])
            raise DataError(
                f"`{name}` holds text, but is used {roles[use.kind]}; its alphabetical codes "
                f"would be {_format_codes(labels)}",
                use.expression.position,
                f"Recode it with the numbers that you intend, as in `pandas.Series({name}).map("
                f"{{{mapping}}})`, or list the categories in the order of their codes in "
                f"`pandas.Categorical({name}, categories=[...])`. "
                f"For one effect per category, use it as an index, as in `effect[{name}[i]]`.",
            )


def _check_compared_columns_overlap(entries: Mapping[str, Entry], uses: _Uses) -> None:
    """Raise `DataError` if a column that is compared with codes has no label of its group.

    It may then be an unrelated factor. Shared codes would exceed the range that it is compared
    with, and unlike an index out of range, that would give no error later.
    """
    for name, entry in entries.items():
        other_names = [other for other in entries if other != name]
        other_labels = {label for other in other_names for label in entries[other].labels or ()}
        use = next((use for use in uses[name] if use.kind is UseKind.EQUALS_CODE), None)
        if use and other_names and other_labels.isdisjoint(entry.labels or ()):
            raise DataError(
                f"`{name}` is compared with the codes of `{other_names[0]}`, but they have no "
                "category in common",
                use.expression.position,
                "If they are one factor, pass both as Categoricals with the same categories. "
                "Otherwise compare each in a loop of its own.",
            )


def _check_compared_constants(name: str, labels: Sequence[str], uses: Sequence[Use]) -> None:
    for use in uses:
        is_code = use.constant >= 1 and float(use.constant).is_integer()
        if use.kind is UseKind.EQUALS_CONSTANT and not is_code:
            raise DataError(
                f"`{name}` holds text with the codes {_format_codes(labels)}, "
                f"so it never equals {use.constant:g}",
                use.expression.position,
                "Compare it with one of these codes, or recode it as numbers.",
            )


def _format_codes(labels: Sequence[str]) -> str:
    return _join_items([f"{label} = {code}" for code, label in enumerate(labels, start=1)])


def _format_list(labels: Sequence[str]) -> str:
    return f"[{_join_items([repr(label) for label in labels])}]"


def _join_items(items: Sequence[str]) -> str:
    ellipsis = ["..."] if len(items) > _MAX_LISTED_LABELS else []
    return ", ".join([*items[:_MAX_LISTED_LABELS], *ellipsis])
