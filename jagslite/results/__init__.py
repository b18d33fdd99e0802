"""Draws, and everything that is computed or drawn from them."""
