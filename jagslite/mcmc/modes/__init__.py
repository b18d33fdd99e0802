"""The search for the modes of a posterior, and the moves between them."""
