"""The methods of a fit, in one class for each topic.

Each method imports its module when called, so that sampling does not load pandas or Matplotlib.
"""
