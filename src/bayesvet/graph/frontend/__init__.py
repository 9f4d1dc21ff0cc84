"""The NumPy interface of traced arrays: operators, dispatch and in-place updates."""
