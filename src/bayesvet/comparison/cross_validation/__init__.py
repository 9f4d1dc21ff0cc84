"""Estimates of the elpd: PSIS-LOO, WAIC, K-fold and leave-future-out."""
