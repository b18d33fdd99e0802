"""Tests that a density is proper, and is truncated by neither an index nor a numerical limit."""
