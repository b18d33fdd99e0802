# Simulated data, not real measurements. Made by models/simulate.py.
"N" <- 14
"dose" <- 500
"hour" <- c(0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10,
12, 16, 20, 24)
"concentration" <- c(3.65, 6.08, 9.42, 10.49, 12.52, 10.94, 9.71, 9.54, 6.7, 6.43,
4.16, 2.13, 0.75, 0.23)
