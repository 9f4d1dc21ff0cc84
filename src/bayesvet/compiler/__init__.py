"""Compiles a graph to SIMD machine code that evaluates eight points (lanes) at once."""
