"""Draws as a CSV file, which is written in blocks of rows."""

import csv
from collections.abc import Iterator
from os import PathLike

import numpy as np

from jagslite.output_files import write_atomically
from jagslite.results.draw_storage import iterate_row_blocks
from jagslite.results.draws import Draws, Names
from jagslite.results.trace import Floats, Indices


def to_csv(fit: Draws, path: str | PathLike[str], names: Names) -> None:
    """Write one row at a time, as `DataFrame.to_csv` is very slow with many columns."""
    headings, sources = fit.select_columns(names)
    with write_atomically(path) as output, output.open("w", encoding="utf-8", newline="") as file:
        # Headings start with a node's name and are quoted, so no label can become a formula.
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(["chain", "draw", *headings])
        for row in _iterate_rows(sources):
            file.write(",".join(map(repr, row)).replace("nan", "") + "\n")


def _iterate_rows(sources: list[tuple[Floats, Indices]]) -> Iterator[list[float]]:
    """Yield the chain, the draw and the values of each row, given (columns, element indices)."""
    for chain_index, draws in iterate_row_blocks(*(columns for columns, _ in sources)):
        block = np.hstack([columns[chain_index, draws][:, indices] for columns, indices in sources])
        for draw_number, row in enumerate(block, start=draws.start + 1):
            yield [chain_index + 1, draw_number, *row.tolist()]
