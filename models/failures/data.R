# Simulated data, not real measurements. Made by models/simulate.py.
"machines" <- 12
"hours" <- c(26.8, 35.2, 6.3, 3.8, 28.2, 104.5, 19, 12.7, 24.4, 6.8,
8.7, 12.9)
"failures" <- c(24, 46, 0, 4, 11, 9, 1, 0, 1, 0,
14, 59)
