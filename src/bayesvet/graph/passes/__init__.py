"""Graph rewrites: simplification, vectorisation and optimised sums."""
