"""Storage of draws in memory and in saved fits."""
