"""JAGS's modules and version. Every supported module is built in."""

import platform
from pathlib import Path

import numpy as np

import jagslite
from jagslite.pyjags.model import File
from jagslite.script.monitors import JAGS_VERSION, MODULES, require_module


def load_module(name: str, modules_dir: File = None) -> None:
    """Check a module's name. Every supported module is always loaded.

    Parameters
    ----------
    name : str
        One of `list_modules()`.
    modules_dir : path-like, optional
        Ignored.

    Raises
    ------
    JagsError
        If the module is not supported.
    """
    require_module(name)


def unload_module(name: str) -> None:
    """Check a module's name. The module stays loaded.

    Parameters
    ----------
    name : str
        One of `list_modules()`.

    Raises
    ------
    JagsError
        If the module is not supported.
    """
    require_module(name)


def list_modules() -> list[str]:
    """Return the names of the supported JAGS modules, as a list of str."""
    return list(MODULES)


def get_modules_dir() -> str:
    """Return the directory of jagslite's functions and distributions, as a str."""
    return str(Path(jagslite.__file__).parent / "library")


def set_modules_dir(directory: File) -> None:
    """Do nothing, since no module is loaded from a file.

    Parameters
    ----------
    directory : path-like
        Ignored.
    """


def version() -> tuple[int, ...]:
    """Return the version of JAGS with which jagslite is compatible, as a tuple of int."""
    return tuple(map(int, JAGS_VERSION.split(".")))


def version_info() -> dict[str, str]:
    """Return the versions of jagslite, JAGS as in `version`, NumPy and Python, by name."""
    return {
        "jagslite": jagslite.__version__,
        "jags": JAGS_VERSION,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
