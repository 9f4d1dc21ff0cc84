"""Findings, remedies and results as data, and how they are rendered as text."""
