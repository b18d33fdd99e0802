"""PLINK `.bed` files, read through bed-reader one tile at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jagslite.errors import DataError
from jagslite.extras import import_optional_module
from jagslite.selection.kernels import Matrix
from jagslite.selection.storage import iterate_tiles

MISSING_GENOTYPE = -127  # in the int8 arrays of bed-reader


def is_plink_source(value: Any) -> bool:
    """Return whether `value` is a path, or what `bed_reader.open_bed` returns."""
    return isinstance(value, str | os.PathLike) or hasattr(value, "sid_count")


def has_missing_code(X: Matrix) -> bool:
    """Return whether `X` is an int8 array of allele counts with bed-reader's code for missing."""
    if X.dtype != np.int8 or not X.size or X.min() != MISSING_GENOTYPE or X.max() > 2:
        return False
    tiles = (X[tile] for tile in iterate_tiles(X.shape))
    return all(((tile >= 0) | (tile == MISSING_GENOTYPE)).all() for tile in tiles)


class Int8Genotypes:
    """An array for which `has_missing_code` is true, as a matrix that is read by slicing."""

    def __init__(self, counts: Matrix) -> None:
        self._counts, self.shape = counts, counts.shape

    def __getitem__(self, tile: tuple[slice, slice]) -> Matrix:
        return _decode_genotypes(self._counts[tile])


def _decode_genotypes(tile: Matrix) -> Matrix:
    """Return the int8 genotypes `tile` as floats, with NaN for the missing ones."""
    return np.where(tile == MISSING_GENOTYPE, np.float32(np.nan), tile)


class PlinkMatrix:
    """The allele counts of a file as a matrix, (individual, variant), that is read by slicing.

    `source` is an `open_bed`, or the path of a `.bed` file with or without its suffix.
    """

    def __init__(self, source: Any) -> None:
        if not hasattr(source, "sid_count"):
            path = Path(source if Path(source).suffix == ".bed" else f"{os.fspath(source)}.bed")
            if not path.is_file():
                raise DataError(f"X is a path, but there is no PLINK file `{path}`.")
            bed_reader = import_optional_module("bed_reader", "plink")
            with _translate_errors():
                source = bed_reader.open_bed(path, num_threads=1)
        self._bed = source
        with _translate_errors():
            self.row_labels, self.names = source.iid.tolist(), source.sid.tolist()
            alleles = source.allele_1, source.allele_2
            if len(set(self.names)) < len(self.names):  # such as "." for every unnamed variant
                _, inverse, counts = np.unique(self.names, return_inverse=True, return_counts=True)
                for j in np.flatnonzero(counts[inverse] > 1):
                    parts = (
                        source.chromosome[j],
                        source.bp_position[j],
                        *sorted(a[j] for a in alleles),
                    )
                    self.names[j] = ":".join(map(str, parts))
        pairs = zip(*(alleles if source.count_A1 else alleles[::-1]), strict=True)
        self.alleles = [f"{counted} {other}" for counted, other in pairs]
        self.shape = len(self.row_labels), len(self.names)
        self._variants = np.arange(len(self.names))
        self._is_flipped = np.zeros(len(self.names), bool)

    def select_variants(self, indices: Matrix, alleles: Sequence[str] | None) -> None:
        """Keep the variants at `indices`, and count the first of each pair of `alleles`.

        PLINK chooses the counted allele for each file, and writes 0 for one that does not occur.
        """
        self._variants, self.shape = indices, (self.shape[0], len(indices))
        self._is_flipped = np.zeros(len(indices), bool)
        for k, j in enumerate(indices if alleles else []):
            if alleles and self.alleles[j] != alleles[k]:
                actual, expected = self.alleles[j].split(" "), alleles[k].split(" ")
                self._is_flipped[k] = not _are_compatible(actual, expected)
                if self._is_flipped[k] and not _are_compatible(actual[::-1], expected):
                    raise DataError(
                        f"Variant `{self.names[j]}` has the alleles {' and '.join(actual)}, but in "
                        f"the fit it had {' and '.join(expected)}."
                    )
        self.names = [self.names[j] for j in indices]

    def __getitem__(self, tile: tuple[slice, slice]) -> Matrix:
        rows, variables = tile
        with _translate_errors():
            counts = self._bed.read((rows, self._variants[variables]), dtype="int8")
        values = _decode_genotypes(counts)
        is_flipped = self._is_flipped[variables]
        values[:, is_flipped] = 2 - values[:, is_flipped]
        return values


def _are_compatible(actual: list[str], expected: list[str]) -> bool:
    pairs = list(zip(actual, expected, strict=True))
    return any(a == b != "0" for a, b in pairs) and all(a == b or "0" in (a, b) for a, b in pairs)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise DataError(
            f"The PLINK files could not be read: {error}",
            fix="A `.bed` file needs its `.bim` and `.fam` files beside it.",
        ) from None
