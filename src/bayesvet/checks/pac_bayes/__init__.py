"""PAC-Bayes generalisation bounds, with their losses and assumptions."""
