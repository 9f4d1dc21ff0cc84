# Writes smooths_in_mgcv.json: for each penalised block of a smooth, the first row of its prior covariance.
# The unpenalised columns are projected out, and the diagonal is scaled to mean 1. The data are simulated.
library(mgcv)
set.seed(1)
table <- data.frame(x = round(rexp(30), 3), z = round(rnorm(30), 3))
format_array <- function(items) paste0("[", paste(items, collapse = ", "), "]")

build_smooth <- function(term) {
  smooth <- smoothCon(eval(str2lang(term)), table, absorb.cons = TRUE)[[1]]
  mixed <- smooth2random(smooth, names(table), type = 2)
  null <- cbind(1, scale(mixed$Xf) * sqrt(30 / 29))
  list(null = null, blocks = list(qr.resid(qr(null), mixed$rand[[1]])))
}

# mgcv's own t2 does not make a margin's penalised columns orthogonal to its line, so multiply its margins here.
build_tensor <- function(x, z) {
  multiply <- function(a, b) tensor.prod.model.matrix(list(a, b))
  list(null = multiply(x$null, z$null), blocks = list(
    multiply(x$null, z$blocks[[1]]), multiply(x$blocks[[1]], z$null), multiply(x$blocks[[1]], z$blocks[[1]])
  ))
}

format_blocks <- function(smooth) format_array(sapply(smooth$blocks, function(block) {
  covariance <- tcrossprod(qr.resid(qr(smooth$null), block))
  format_array(round(covariance[1, ] / mean(diag(covariance)), 8))
}))

smooths <- sapply(c("s(x)", "s(x, k=20)", "s(x, bs='cr', k=7)", "s(x, bs='cc')"), build_smooth, simplify = FALSE)
smooths[["t2(x, z)"]] <- build_tensor(build_smooth("s(x, bs='cr', k=5)"), build_smooth("s(z, bs='cr', k=5)"))
covariances <- paste0('"', names(smooths), '": ', sapply(smooths, format_blocks), collapse = ",\n")
cat('{"x": ', format_array(table$x), ',\n"z": ', format_array(table$z), ',\n"covariances": {\n', covariances, "}}\n",
    sep = "", file = "smooths_in_mgcv.json")
