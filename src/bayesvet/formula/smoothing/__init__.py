"""The bases of smooth terms and Gaussian processes, and the tests of whether a basis is large enough."""
