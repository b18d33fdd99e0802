"""The default method of variable selection: a short, exact, Rao-Blackwellised Markov chain."""
