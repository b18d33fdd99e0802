"""Draws in HDF5 files, with one dataset for each variable, as pyjags stores them."""

import os

import numpy as np

from jagslite.extras import import_optional_module
from jagslite.output_files import write_atomically
from jagslite.pyjags.chain_utilities import Samples, mask_missing


def save_samples_dictionary_to_file(
    filename: str | os.PathLike[str], samples: Samples, compression: bool = True
) -> None:
    """Write draws to an HDF5 file. Masked elements are stored as NaN.

    Parameters
    ----------
    filename : path-like
    samples : dict of str to ndarray
        A result of `Model.sample`.
    compression : bool, default True
        Whether to compress with gzip.

    Raises
    ------
    JagsError
        If the `hdf5` extra is not installed, or the file cannot be written.
    """
    h5py = import_optional_module("h5py", "hdf5")
    with write_atomically(filename) as path, h5py.File(path, "w") as file:
        for name, draws in samples.items():
            values = np.ma.filled(draws, np.nan)
            file.create_dataset(name, data=values, compression="gzip" if compression else None)


def load_samples_dictionary_from_file(filename: str | os.PathLike[str]) -> Samples:
    """Read the draws that `save_samples_dictionary_to_file` wrote.

    Parameters
    ----------
    filename : path-like

    Returns
    -------
    dict of str to ndarray

    Raises
    ------
    JagsError
        If the `hdf5` extra is not installed.
    OSError
        If the file cannot be read.
    """
    with import_optional_module("h5py", "hdf5").File(filename, "r") as file:
        return {name: mask_missing(dataset[()]) for name, dataset in file.items()}
