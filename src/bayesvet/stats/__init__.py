"""Statistics on arrays of draws, independent of models and fits."""
