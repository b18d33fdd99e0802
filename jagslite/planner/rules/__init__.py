"""Planner rules: rewrites, marginalisations and assignments of transition kernels."""
