"""Posterior and prior predictive checks, and LOO-PIT."""
