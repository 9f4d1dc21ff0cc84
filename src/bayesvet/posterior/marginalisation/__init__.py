"""Exact marginalisation of normal effects in a normal or log-normal likelihood."""
