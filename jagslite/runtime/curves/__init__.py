"""Response curves: the expected value of a node as a function of one covariate."""
