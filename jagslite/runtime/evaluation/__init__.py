"""Evaluation of model nodes at draws: log likelihoods and predictions."""
