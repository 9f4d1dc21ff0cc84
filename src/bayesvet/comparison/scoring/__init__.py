"""Pointwise log scores of observations, paired by row and on a common measure."""
