# Times lme4 and glmmTMB at their defaults, after a small fit by each, and writes the median seconds (null on failure):
#   Rscript mixed_models.R TABLE.csv FORMULA FAMILY REPEATS OUTPUT.json
suppressMessages({library(lme4); library(glmmTMB)})
arguments <- as.list(commandArgs(trailingOnly = TRUE))
names(arguments) <- c("table", "formula", "family", "repeats", "output")
table <- read.csv(arguments$table, stringsAsFactors = TRUE)
family <- switch(arguments$family, normal = gaussian(), bernoulli = binomial(), poisson = poisson())
peers <- list(
  lme4 = function(formula, data, family) {
    if (family$family == "gaussian") lmer(formula, data) else glmer(formula, data, family)
  },
  glmmTMB = function(formula, data, family) glmmTMB(formula, data, family)
)
time_peer <- function(fit_model) {
  for (index in 1:2) fit_model(I(1 * (Reaction > 300)) ~ Days + (1 | Subject), sleepstudy, family)
  time_fit <- function(index) system.time(fit_model(as.formula(arguments$formula), table, family))[["elapsed"]]
  tryCatch(median(sapply(seq_len(as.integer(arguments$repeats)), time_fit)), error = function(error) {
    message(conditionMessage(error))
    NA
  })
}
jsonlite::write_json(lapply(peers, time_peer), arguments$output, auto_unbox = TRUE, digits = NA, na = "null")
