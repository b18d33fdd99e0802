"""Markov transition kernels. `kernel` defines their interface and `composite` combines them."""
