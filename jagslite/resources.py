"""Locations of the shipped grammar, the example models and the cache."""

import os
from pathlib import Path
from typing import Literal

import platformdirs

_PACKAGE_DIRECTORY = Path(__file__).parent


def folder(name: Literal["grammar", "models"]) -> Path:
    """Return a directory of files that ship with jagslite.

    Parameters
    ----------
    name : {"grammar", "models"}
        The Lark grammars, or the example models with their data.

    Returns
    -------
    pathlib.Path
        The directory: inside the package once it is installed, and beside it in a checkout.
    """
    installed_directory = _PACKAGE_DIRECTORY / name
    return installed_directory if installed_directory.is_dir() else _PACKAGE_DIRECTORY.parent / name


def get_cache_directory() -> Path:
    """Return the directory for compiled code and parser tables.

    It is the value of `JAGSLITE_CACHE` if that is set, and otherwise the user's cache directory.
    """
    return Path(os.environ.get("JAGSLITE_CACHE") or platformdirs.user_cache_dir("jagslite"))
