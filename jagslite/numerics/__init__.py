"""Numerical algorithms that do not depend on a model: factorisations, optimisation, variates."""
