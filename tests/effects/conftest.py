import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def table():
    """Simulated predictors, and a response of each kind."""
    rng, count = np.random.default_rng(0), 60
    return pd.DataFrame(
        {
            "x": rng.normal(size=count),
            "z": rng.gamma(3, size=count),
            "arm": rng.choice(["a", "b", "c"], count),
            "flag": rng.random(count) < 0.4,
            "g": rng.choice(list("pqrst"), count),
            "h": rng.choice(list("uvw"), count),
            "n": rng.integers(4, 9, count),
            "real": rng.normal(size=count),
            "positive": rng.gamma(4, size=count),
            "fraction": rng.beta(2, 3, count),
            "count": rng.integers(0, 4, count),
            "binary": rng.integers(0, 2, count),
            "rating": pd.Categorical.from_codes(np.arange(count) % 3, ["low", "mid", "high"], ordered=True),
        }
    )
