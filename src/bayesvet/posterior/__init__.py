"""The unconstrained log posterior, built by a pipeline of passes."""
