"""Gaussian processes over the rows of one or more series, and responses whose errors follow them."""
