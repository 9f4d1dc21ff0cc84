"""Convergence diagnostics, pathologies of the posterior, and the posterior summary."""
