"""The misfit scan: score tests of the plausible expansions of a fitted model, ranked so that causes come first."""
