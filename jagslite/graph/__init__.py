"""From a syntax tree and data to the directed graph of nodes, and its joint density."""
