# Times marginaleffects on an rstanarm fit of 4 chains of 1,000 draws, and writes the seconds and first estimates:
#   Rscript marginal_effects.R TABLE.csv FORMULA FAMILY FACTOR NUMBER REPEATS OUTPUT.json
suppressMessages({library(rstanarm); library(marginaleffects)})
arguments <- as.list(commandArgs(trailingOnly = TRUE))
names(arguments) <- c("table", "formula", "family", "factor", "number", "repeats", "output")
options(marginaleffects_posterior_center = "mean")
table <- read.csv(arguments$table, stringsAsFactors = TRUE)
fit_model <- if (grepl("|", arguments$formula, fixed = TRUE)) stan_glmer else stan_glm
family <- if (arguments$family == "bernoulli") binomial() else gaussian()
fit <- fit_model(as.formula(arguments$formula), table, family = family, QR = TRUE, seed = 1, refresh = 0,
                 warmup = 300, iter = 1300, adapt_delta = 0.8, cores = parallel::detectCores())
tasks <- list(
  contrast = function() avg_comparisons(fit, variables = arguments$factor, newdata = table),
  slope = function() avg_slopes(fit, variables = arguments$number, newdata = table),
  means = function() avg_predictions(fit, by = arguments$factor, newdata = table)
)
results <- lapply(tasks, function(run) {
  seconds <- numeric(as.integer(arguments$repeats))
  for (index in seq_along(seconds)) seconds[index] <- system.time(result <- run())[["elapsed"]]
  list(seconds = median(seconds), estimate = result$estimate[1])
})
jsonlite::write_json(results, arguments$output, auto_unbox = TRUE, digits = NA)
