# Run one chain of bayesm's hierarchical logit, with one normal component and its default priors.
# Arguments: a CSV of person, chosen and the design; the output prefix; iterations; the seed.
# A column whose name starts with "negative" is constrained to be negative.
# Writes the population's means and sds to PREFIX.csv, and each person's draws to PREFIX.bin.
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1])
option_count <- nrow(table) / sum(table$chosen)
read_person <- function(rows) {
  list(y = (which(rows$chosen == 1) - 1) %% option_count + 1, X = as.matrix(rows[-(1:2)]))
}
data <- list(p = option_count, lgtdata = lapply(split(table, table$person), read_person))
prior <- list(ncomp = 1, SignRes = -startsWith(names(table)[-(1:2)], "negative"))
set.seed(as.integer(arguments[4]))
invisible(capture.output(fit <- bayesm::rhierMnlRwMixture(
  Data = data, Prior = prior, Mcmc = list(R = as.integer(arguments[3]), keep = 10, nprint = 0)
)))
summarize_draw <- function(components) {
  root <- solve(components[[1]]$rooti)
  c(components[[1]]$mu, sqrt(colSums(root^2)))
}
write.csv(t(sapply(fit$nmix$compdraw, summarize_draw)), paste0(arguments[2], ".csv"), row.names = FALSE)
writeBin(as.vector(fit$betadraw), paste0(arguments[2], ".bin"))
