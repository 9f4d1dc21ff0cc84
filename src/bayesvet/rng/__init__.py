"""Compiled random variate generators."""
