"""The log density of a model, and its transform to unconstrained space."""
