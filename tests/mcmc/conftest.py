import importlib.util
from dataclasses import replace

import pytest

from jagslite.mcmc import block
from tests.reference_posterior import patch_return_value


@pytest.fixture
def configure_adaptation(monkeypatch):
    """Return a function that changes fields of the `AdaptationConfig` of later models."""

    def configure(**changes):
        (config,) = block.build_block_kernels.__defaults__
        monkeypatch.setattr(
            block.build_block_kernels, "__defaults__", (replace(config, **changes),)
        )

    return configure


@pytest.fixture
def block_states(monkeypatch):
    """Return the list to which each new state of a `BlockKernel` is appended."""
    states = []
    patch_return_value(
        monkeypatch, block.BlockKernel, "init_state", lambda state: states.append(state) or state
    )
    return states


@pytest.fixture
def recompile_step(monkeypatch):
    """Return a function that recompiles a native function with some of its globals replaced.

    Each replacement is a function from the original value to the new one.
    """

    def recompile(module, function_name, **replacements):
        module_copy = importlib.util.module_from_spec(module.__spec__)
        module.__spec__.loader.exec_module(module_copy)
        for name, build_replacement in replacements.items():
            setattr(module_copy, name, build_replacement(getattr(module_copy, name)))
        monkeypatch.setattr(module, function_name, getattr(module_copy, function_name))

    return recompile
