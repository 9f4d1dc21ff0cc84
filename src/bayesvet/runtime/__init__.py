"""Threads, progress, forks, the Numba cache and atomic file writes."""
