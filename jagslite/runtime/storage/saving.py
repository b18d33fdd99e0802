"""Writes a run as a zip archive of JSON and NumPy arrays. docs/saved-files.md gives the formats."""

import json
import os
import zipfile
from typing import IO, Any

import numpy as np

from jagslite.output_files import write_atomically
from jagslite.results import draw_storage
from jagslite.results.fit import Fit
from jagslite.runtime.chain import ChainState
from jagslite.runtime.storage.run_record import RunRecord, WarmupRecord

MANIFEST_NAME = "fit.json"
FIT_FORMAT, WARMUP_FORMAT = "jagslite fit", "jagslite warm-up checkpoint"
FORMAT_VERSIONS = {FIT_FORMAT: 2, WARMUP_FORMAT: 2}


def save_fit(fit: Fit, record: RunRecord, path: str | os.PathLike[str]) -> None:
    """Write `fit` atomically. `record.states` must have its checkpoint."""
    writer = _ArchiveWriter(FIT_FORMAT, record)
    add_array = writer.add_array
    writer.manifest |= {
        "jagslite_version": record.version or "",
        "first_iteration": fit.iterations.start,
        "draws": fit.draws,
        "divergences": fit.divergences,
        "labels": fit.labels,
        "traces": {
            text: {
                "variable": trace.name,
                "indices": [np.asarray(indices).tolist() for indices in trace.indices],
                "values": add_array("traces", trace.values),
            }
            for text, trace in fit.traces.items()
        },
        "derived": [text for text in fit.traces if text not in record.traces],
        "derivations": [
            {
                "relations": relations,
                "data": {name: add_array("data", x) for name, x in data.values.items()},
                "data_axis_labels": data.axis_labels,
            }
            for relations, data in record.derivations
        ],
        "moments": {
            text: {"mean": add_array("moments", mean), "variance": add_array("moments", variance)}
            for text, (mean, variance) in fit.moments.items()
        },
        "sample_statistics": {
            name: add_array("statistics", values) for name, values in fit.sample_statistics.items()
        },
    }
    writer.write_archive(path)


def save_warmup(record: WarmupRecord, path: str | os.PathLike[str]) -> None:
    """Write a warm-up checkpoint atomically. `record.states` must have its checkpoint."""
    writer = _ArchiveWriter(WARMUP_FORMAT, record)
    writer.manifest |= {
        "warmup": record.warmup,
        "monitor": record.request.monitor,
        "moments": record.request.moments,
    }
    writer.write_archive(path)


class _ArchiveWriter:
    """Collects the arrays and the manifest, starting with the fields that both formats have."""

    def __init__(self, format_name: str, record: RunRecord | WarmupRecord) -> None:
        self._arrays: dict[str, np.ndarray] = {}
        spec, states = record.spec, record.states
        values = states.checkpoint.values
        self.manifest: dict[str, Any] = {
            "format": format_name,
            # A reader of version 1 ignores the dialect, and reads every model as JAGS.
            "version": 1 if spec.dialect.name == "jags" else FORMAT_VERSIONS[format_name],
            "model": spec.text,
            "dialect": spec.dialect.name,
            "dialect_reason": spec.dialect.reason,
            "user_names": spec.user_names,
            "data": {name: self.add_array("data", x) for name, x in spec.data.values.items()},
            "data_labels": spec.data.labels,
            "data_column_names": spec.data.column_names,
            "data_axis_labels": spec.data.axis_labels,
            "data_group_columns": spec.data.group_columns,
            "data_key": spec.key,
            "samplers": spec.samplers,
            "seed": record.request.seed,
            "keys": states.keys,
            "last_iteration": states.last_iteration,
            "thin": record.request.thin,
            "draws_wanted": record.request.draws,
            "values": {name: self.add_array("values", x) for name, x in values.items()},
            "memory": {
                "fingerprint": states.checkpoint.fingerprint,
                "start": states.starts and self._add_states(states.starts),
                "end": self._add_states(states.ends),
            },
        }

    def add_array(self, directory: str, array: np.ndarray) -> str:
        """Add `array` to the archive, and return the name of its member."""
        member_name = f"{directory}/{len(self._arrays)}.npy"
        self._arrays[member_name] = np.asarray(array)
        return member_name

    def _add_states(self, states: list[ChainState]) -> list[str]:
        arrays_by_field = zip(*(state.arrays for state in states), strict=True)
        return [self.add_array("memory", np.stack(arrays)) for arrays in arrays_by_field]

    def write_archive(self, path: str | os.PathLike[str]) -> None:
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            archive.writestr(MANIFEST_NAME, json.dumps(self.manifest), zipfile.ZIP_DEFLATED)
            for member_name, array in self._arrays.items():
                with archive.open(member_name, "w", force_zip64=True) as member:
                    _write_array(member, array)


def _write_array(file: IO[bytes], array: np.ndarray) -> None:
    """Write `array` in the .npy format, in blocks if it is on disk."""
    if not draw_storage.is_on_disk(array):
        np.lib.format.write_array(file, array, allow_pickle=False)
        return
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    for block in draw_storage.iterate_row_blocks(array):
        file.write(array[block].tobytes())
