# Simulated data, not real measurements. Made by models/simulate.py.
"N" <- 15
"group" <- c(1, 1, 1, 1, 1, 1, 1, 1, 2, 2,
2, 2, 2, 2, 2)
"y" <- c(22.1, 35.1, 52.5, 33.7, 39.3, 37.8, 41.9, 38.9, 35.5, 39.3,
50.6, 43.3, 32.6, 39.3, 46.9)
