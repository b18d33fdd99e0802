"""Plots of draws and of the model graph, and the HTML report."""
