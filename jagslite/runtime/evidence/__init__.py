"""The marginal likelihood of a model, and its log density at given values."""
