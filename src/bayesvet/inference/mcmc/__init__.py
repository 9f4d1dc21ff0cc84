"""Markov chain Monte Carlo: the sampler and its transitions."""
