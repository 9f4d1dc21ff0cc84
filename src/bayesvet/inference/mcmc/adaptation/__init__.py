"""Warm-up: step size, mass matrix and stuck chains."""
