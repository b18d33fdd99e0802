"""Warm-up adaptation of the parameters of transition kernels."""
