"""Analyses of graphs: affine forms and row dependence."""
