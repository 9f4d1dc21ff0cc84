"""Partial non-centring of hierarchical parameters."""
