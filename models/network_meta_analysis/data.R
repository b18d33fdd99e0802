# Simulated data, not real measurements. Made by models/simulate.py.
"N" <- 24
"K" <- 5
"arms" <- c(2, 2, 2, 2, 2, 2, 2, 2, 2, 2,
2, 2, 2, 2, 2, 2, 2, 2, 3, 3,
3, 3, 3, 4)
"treatment" <- structure(c(3, 1, 1, 1, 2, 1, 1, 2, 1, 1,
2, 2, 1, 1, 1, 1, 1, 1, 1, 2,
2, 1, 3, 1, 5, 4, 3, 2, 5, 3,
3, 4, 4, 2, 5, 5, 4, 4, 2, 4,
4, 3, 2, 3, 4, 3, 4, 2, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, 3, 4, 5, 4,
5, 4, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, 5), .Dim = c(24, 4))
"size" <- structure(c(110, 81, 103, 193, 71, 110, 146, 198, 192, 173,
109, 137, 44, 117, 94, 72, 111, 83, 135, 78,
99, 197, 174, 185, 113, 81, 108, 187, 78, 112,
137, 198, 192, 167, 103, 144, 46, 114, 102, 78,
108, 85, 140, 79, 97, 205, 175, 184, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, 141, 77, 95, 197,
179, 182, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, 186), .Dim = c(24, 4))
"events" <- structure(c(23, 17, 31, 98, 15, 57, 38, 50, 55, 55,
32, 52, 19, 46, 43, 13, 42, 28, 68, 28,
32, 77, 34, 110, 14, 18, 33, 74, 10, 37,
39, 49, 30, 43, 14, 39, 13, 22, 28, 13,
26, 24, 51, 23, 22, 33, 27, 62, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, 41, 26, 23, 46,
14, 64, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, NA, NA, NA, NA, NA,
NA, NA, NA, NA, NA, 54), .Dim = c(24, 4))
