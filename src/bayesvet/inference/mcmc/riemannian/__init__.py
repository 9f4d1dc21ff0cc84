"""Riemannian Hamiltonian Monte Carlo."""
