"""Reads saved fits and warm-up checkpoints, validating every field. The model is compiled later."""

import json
import math
import os
import zipfile
import zlib
from tokenize import TokenError
from typing import IO, Any, TypeVar

import numpy as np

from jagslite.data import Dataset
from jagslite.data.dataset import AxisLabels
from jagslite.dialects.translation import DIALECT_NAMES, Dialect
from jagslite.errors import DataError, UsageError
from jagslite.jit.pointers import Floats
from jagslite.results import draw_storage
from jagslite.results.fit import Fit
from jagslite.results.trace import Labels, Trace
from jagslite.runtime.arguments import MAX_CHAINS, MAX_ITERATIONS
from jagslite.runtime.chain import ChainState
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.runtime.run import Run
from jagslite.runtime.storage.chain_states import ChainCheckpoint, ChainStates
from jagslite.runtime.storage.recording import DerivedRelations, Request
from jagslite.runtime.storage.run_record import RunRecord, WarmupRecord
from jagslite.runtime.storage.saving import FIT_FORMAT, FORMAT_VERSIONS, MANIFEST_NAME

T = TypeVar("T")
_MAX_MANIFEST_BYTES = 1 << 30
_MAX_EXPANSION = 64  # of the arrays' size over the file's, in case the archive was compressed
_DRAW_DIRECTORIES = ("traces/", "statistics/")
# What zipfile, json and NumPy raise on corrupt bytes, and what a missing or invalid field raises.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, EOFError, OSError)
_CONTENT_ERRORS = (ValueError, LookupError, TypeError, RuntimeError)


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit that `Fit.save` or a checkpoint wrote.

    The file holds no pickle, and nothing in it is executed. Every release reads the files of
    earlier releases.

    Parameters
    ----------
    path : str or path-like
        The saved fit.

    Returns
    -------
    Fit
        The draws with their model and data. It can be summarised, plotted, used for prediction
        and model comparison, or continued with `resume`.

    Raises
    ------
    DataError
        If the file cannot be read, is damaged or has a newer format, or if it is a checkpoint from
        warm-up, which has no draws and is read by `resume`.
    LimitError
        If the draws exceed 2 GB, and the temporary directory has no space for a copy of them.
    UsageError
        If `path` is not a path.
    """
    saved = read_saved_run(path)
    if isinstance(saved, WarmupRecord):
        raise DataError(
            f"`{path}` is a checkpoint from iteration {saved.states.last_iteration:,} of "
            f"{saved.warmup:,} of warm-up, so it has no draws yet",
            fix="Finish the run with `jagslite.resume(path)` or the command `jagslite resume`.",
        )
    return saved


def read_saved_run(path: str | os.PathLike[str]) -> Fit | WarmupRecord:
    """Return the fit or the warm-up checkpoint in the file `path`."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a saved fit, not {path!r}")
    try:
        file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read the saved fit `{path}`: {error}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            manifest_size = archive.getinfo(MANIFEST_NAME).file_size
            _check_content(manifest_size < _MAX_MANIFEST_BYTES, "the manifest is too large")
            manifest = json.loads(archive.read(MANIFEST_NAME))
            _check_content(manifest["format"] in FORMAT_VERSIONS, "unknown format")
            max_version = FORMAT_VERSIONS[manifest["format"]]
            if _validate_integer(manifest["version"], 1) > max_version:
                raise DataError(
                    f"`{path}` has format version {manifest['version']}, and this jagslite reads "
                    f"up to version {max_version}",
                    fix="Upgrade jagslite.",
                )
            reader = _ArchiveReader(archive, manifest, os.path.getsize(file.name))
            return reader.read_fit() if manifest["format"] == FIT_FORMAT else reader.read_warmup()
    except _CORRUPTION_ERRORS + _CONTENT_ERRORS as error:
        raise DataError(f"`{path}` is truncated, damaged or not a saved fit ({error})") from None


def _check_content(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _validate_type(value: Any, expected_type: type[T]) -> T:
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}, not {type(value).__name__}")
    return value


def _validate_integer(value: Any, minimum: int, maximum: int = MAX_ITERATIONS) -> int:
    _check_content(minimum <= _validate_type(value, int) <= maximum, "an integer is out of range")
    return int(value)


def _validate_key(value: Any) -> int:
    return _validate_integer(value, -(2**63), 2**63 - 1)


def _validate_strings(value: Any) -> tuple[str, ...]:
    return tuple(_validate_type(text, str) for text in _validate_type(value, list))


def _validate_labels(axes: Any) -> Labels:
    return [None if x is None else _validate_strings(x) for x in _validate_type(axes, list)]


def _validate_axis_labels(value: Any) -> dict[str, AxisLabels]:
    return {
        name: tuple(tuple(x) if x else None for x in _validate_labels(axes))
        for name, axes in _validate_type(value, dict).items()
    }


def _read_blocks(file: IO[bytes], target: Floats) -> None:
    for block in draw_storage.iterate_row_blocks(target):
        rows = target[block]
        rows[...] = np.frombuffer(file.read(rows.nbytes)).reshape(rows.shape)


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile, manifest: dict[str, Any], file_size: int) -> None:
        self._archive, self._manifest, self._file_size = archive, manifest, file_size
        self._keys = [_validate_key(key) for key in _validate_type(manifest["keys"], list)]
        self._chain_count = _validate_integer(len(self._keys), 1, MAX_CHAINS)
        self._thin = _validate_integer(manifest["thin"], 1)
        self._last_iteration = _validate_integer(manifest["last_iteration"], 0)
        self._disk_buffer: Floats | None = None  # the unused part of the draws' temporary file

    def read_fit(self) -> Fit:
        manifest, thin = self._manifest, self._thin
        draw_count = _validate_integer(manifest["draws"], 1)
        first_iteration = _validate_integer(manifest["first_iteration"], thin)
        iterations = range(first_iteration, first_iteration + thin * draw_count, thin)
        _validate_integer(self._last_iteration, iterations[-1], iterations[-1] + thin - 1)
        self._disk_buffer = self._allocate_disk_buffer()
        traces = {text: self._read_trace(x, draw_count) for text, x in self._get_items("traces")}
        moments = {text: self._read_moments(entry) for text, entry in self._get_items("moments")}
        statistics = {
            name: self._read_floats(member_name, self._chain_count, draw_count)
            for name, member_name in self._get_items("sample_statistics", is_optional=True)
        }
        _check_content(all(x.ndim == 2 for x in statistics.values()), "invalid sample statistics")
        divergences = [
            _validate_integer(count, 0) for count in _validate_type(manifest["divergences"], list)
        ]
        _check_content(len(divergences) == self._chain_count, "invalid divergence counts")
        derived = _validate_strings(manifest.get("derived", []))
        monitored = {text: trace for text, trace in traces.items() if text not in derived}
        request = self._read_request(tuple(monitored), tuple(moments), draw_count)
        states = self._read_chain_states(first_iteration - thin, is_adapting=False)
        version = _validate_type(manifest.get("jagslite_version", ""), str)
        record = RunRecord(
            self._read_spec(), request, states, iterations, monitored, moments, version
        )._replace(
            derivations=tuple(map(self._read_derivation, manifest.get("derivations", []))),
            derived_traces={text: traces[text] for text in derived},
        )
        return Fit(
            traces,
            run=Run(record),
            labels={name: _validate_labels(axes) for name, axes in self._get_items("labels")},
            iterations=iterations,
            divergences=divergences,
            moments=moments,
            sample_statistics=statistics,
        )

    def read_warmup(self) -> WarmupRecord:
        manifest = self._manifest
        warmup = _validate_integer(manifest["warmup"], self._last_iteration)
        traced, averaged = (_validate_strings(manifest[field]) for field in ("monitor", "moments"))
        request = self._read_request(traced, averaged, 1)
        states = self._read_chain_states(0, is_adapting=True)
        return WarmupRecord(self._read_spec(), request, states, warmup)

    def _allocate_disk_buffer(self) -> Floats | None:
        """Return space for all draws if they are too large for memory.

        They are copied rather than mapped in place, as the archive may be overwritten later.
        """
        members = [x for x in self._archive.infolist() if x.filename.startswith(_DRAW_DIRECTORIES)]
        byte_count = sum(member.file_size for member in members)
        if byte_count <= draw_storage.MAX_MEMORY_BYTES:
            return None
        _check_content(byte_count <= _MAX_EXPANSION * self._file_size, "the draws are too large")
        return draw_storage.allocate_on_disk((byte_count // 8,))

    def _get_items(self, field: str, is_optional: bool = False) -> Any:
        if is_optional and field not in self._manifest:
            return ()
        return _validate_type(self._manifest[field], dict).items()

    def _read_request(
        self, traced: tuple[str, ...], averaged: tuple[str, ...], min_draws: int
    ) -> Request:
        _check_content(traced or averaged, "no monitors")
        max_draws = MAX_ITERATIONS // self._thin
        draws = _validate_integer(self._manifest["draws_wanted"], min_draws, max_draws)
        seed = self._manifest.get("seed")
        _check_content(seed is None or _validate_type(seed, int) >= 0, "the seed is negative")
        return Request(traced, averaged, draws, self._thin, seed)

    def _read_spec(self) -> ModelSpec:
        """Return the model with its data, whose text columns are already coded."""
        manifest = self._manifest
        data = Dataset(
            {name: self._read_floats(member_name) for name, member_name in self._get_items("data")},
            {name: _validate_strings(labels) for name, labels in self._get_items("data_labels")},
            column_names={
                name: _validate_strings(columns)
                for name, columns in self._get_items("data_column_names", is_optional=True)
            },
            axis_labels=_validate_axis_labels(manifest.get("data_axis_labels", {})),
            group_columns={
                name: _validate_type(column, str)
                for name, column in self._get_items("data_group_columns", is_optional=True)
            },
        )
        text, key = _validate_type(manifest["model"], str), _validate_key(manifest["data_key"])
        dialect = Dialect(
            manifest.get("dialect", "jags"),
            _validate_type(manifest.get("dialect_reason", "the saved fit names no other"), str),
        )
        _check_content(dialect.name in DIALECT_NAMES, "unknown dialect")
        names = manifest.get("user_names")
        user_names = None if names is None else tuple(_validate_strings(names))
        return ModelSpec(text, data, manifest["samplers"], key, dialect, user_names)

    def _read_derivation(self, entry: dict[str, Any]) -> DerivedRelations:
        members = _validate_type(entry["data"], dict)
        data = Dataset(
            {name: self._read_floats(member_name) for name, member_name in members.items()},
            axis_labels=_validate_axis_labels(entry["data_axis_labels"]),
        )
        return DerivedRelations(_validate_type(entry["relations"], str), data)

    def _read_trace(self, entry: dict[str, Any], draw_count: int) -> Trace:
        values = self._read_floats(entry["values"], self._chain_count, draw_count)
        indices = [
            [_validate_integer(index, 1) for index in _validate_type(axis, list)]
            for axis in entry["indices"]
        ]
        extents = [len(axis) for axis in indices if len(axis) != 1]
        expected_extents = [extent for extent in values.shape[2:] if extent != 1]
        _check_content(values.size and extents == expected_extents, "invalid indices")
        return Trace(values, _validate_type(entry["variable"], str), indices)

    def _read_moments(self, entry: dict[str, Any]) -> tuple[Floats, Floats]:
        mean = self._read_floats(entry["mean"], self._chain_count)
        variance = self._read_floats(entry["variance"], self._chain_count)
        _check_content(mean.size and mean.shape == variance.shape, "moments of different shapes")
        return mean, variance

    def _read_chain_states(self, start_iteration: int, is_adapting: bool) -> ChainStates:
        def read_states(member_names: Any, iteration: int) -> list[ChainState]:
            arrays = [
                self._read_array(member_name, self._chain_count)
                for member_name in _validate_type(member_names, list)
            ]
            return [
                ChainState(key, iteration, [array[index] for array in arrays], is_adapting)
                for index, key in enumerate(self._keys)
            ]

        memory = _validate_type(self._manifest.get("memory", {}), dict)
        values = {
            name: self._read_floats(member_name, self._chain_count)
            for name, member_name in self._get_items("values")
        }
        return ChainStates(
            read_states(memory["start"], start_iteration) if memory.get("start") else None,
            read_states(memory.get("end", []), self._last_iteration),
            ChainCheckpoint(_validate_type(memory.get("fingerprint", ""), str), values),
        )

    def _read_floats(self, member_name: Any, *leading_shape: int) -> Floats:
        array = self._read_array(member_name, *leading_shape)
        _check_content(array.dtype.kind == "f", "an array is not of floats")
        return np.asarray(array, np.float64, order="C")

    def _read_array(self, member_name: Any, *leading_shape: int) -> np.ndarray:
        """Validate the header before reading, so that a damaged one cannot exhaust the memory."""
        with self._archive.open(_validate_type(member_name, str)) as member:
            _check_content(np.lib.format.read_magic(member) == (1, 0), "unknown array format")
            shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
            element_count = math.prod(max(extent, 1) for extent in shape)
            _check_content(dtype.kind in "fiub", "an array is not numeric")
            _check_content(shape[: len(leading_shape)] == leading_shape, "wrong array shape")
            _check_content(element_count <= 8 * self._file_size, "an array is too large")
            is_draws = member_name.startswith(_DRAW_DIRECTORIES) and len(shape) >= 2
            is_streamable = is_draws and dtype == np.float64 and not is_fortran_order
            if self._disk_buffer is not None and is_streamable:
                array, self._disk_buffer = np.split(self._disk_buffer, [math.prod(shape)])
                array = array.reshape(shape)
                _read_blocks(member, array)
            else:
                member.seek(0)
                array = np.lib.format.read_array(member, allow_pickle=False)
            _check_content(not member.read(1), "bytes follow an array")  # the end checks the CRC
            return array
