"""The parts of `Run`, one for each topic."""
