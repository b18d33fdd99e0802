"""Optional dependencies, imported when a feature first needs them."""

import importlib
from types import ModuleType

from jagslite.errors import Error


class MissingExtraError(Error, ImportError):
    """A feature needs an optional package that is not installed."""


def import_optional_module(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise `MissingExtraError` that says how to install `extra`."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs `{module_name.partition('.')[0]}`, which could not be imported ({error})",
            fix=f'Install it by running, in a clone of jagslite: pip install ".[{extra}]"',
        ) from None
