"""Benchmarks of jagslite. Run each from a clone, as in `python -m benchmarks.startup`."""
