"""Normal approximations: ADVI and Laplace's method."""
