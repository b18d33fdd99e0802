# Time one JAGS run. Arguments: model, data, inits, output, chains, warmup, draws, glm, monitors...
# The output holds the seconds to build, warm up and sample, the column names, and (in .bin) the draws.
suppressMessages(library(rjags))
arguments <- commandArgs(trailingOnly = TRUE)
counts <- as.integer(arguments[5:7])
if (as.logical(arguments[8])) load.module("glm", quiet = TRUE)

values_in <- function(path) {
  found <- new.env()
  source(path, local = found)
  as.list(found)
}
data <- values_in(arguments[2])
inits <- lapply(seq_len(counts[1]), function(chain) {
  c(values_in(arguments[3]), .RNG.name = "base::Mersenne-Twister", .RNG.seed = chain)
})

clock <- Sys.time()
model <- jags.model(arguments[1], data, inits, n.chains = counts[1], n.adapt = 0, quiet = TRUE)
clock[2] <- Sys.time()
update(model, counts[2], progress.bar = "none")
invisible(adapt(model, 0, end.adaptation = TRUE))
clock[3] <- Sys.time()
chains <- coda.samples(model, arguments[-(1:8)], counts[3], progress.bar = "none")
clock[4] <- Sys.time()

writeLines(c(diff(as.numeric(clock)), varnames(chains)), arguments[4])
writeBin(as.double(unlist(chains)), paste0(arguments[4], ".bin"))
