"""Derived quantities of a fit: means, contrasts and slopes of the response."""
