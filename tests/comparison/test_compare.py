import numpy as np
import pandas as pd
import pytest
from exact_normal import linear, simulate_line
from scipy import stats

import bayesvet as bv
from bayesvet.comparison.stacking import predict_stacked

Y8 = np.linspace(-1.5, 1.5, 8)
L = stats.norm.logpdf(Y8, np.random.default_rng(2).normal(0, 0.3, size=(4, 250, 1)))


def build_stored_fit(log_likelihood, y):
    groups = {"log_likelihood": {"log_lik": log_likelihood}, "observed_data": {"y": y}}
    return bv.Fit({"mu": np.zeros((4, 250))}, groups=groups)


@pytest.fixture(scope="module")
def fits():
    y, X = simulate_line(150)
    return {"flat": bv.fit(linear(y, X[:, :1]), seed=1), "line": bv.fit(linear(y, X), seed=1)}


def test_large_elpd_difference_selects_winner(fits):
    result = bv.compare(fits)
    difference = bv.loo(fits["flat"]).pointwise - bv.loo(fits["line"]).pointwise
    assert result.winner == "line" and list(result.table.index) == ["line", "flat"]
    assert result.table.loc["flat", "elpd_diff"] == pytest.approx(difference.sum())
    assert result.table.loc["flat", "se_diff"] == pytest.approx(np.sqrt(150) * difference.std(ddof=1))
    assert result.influential().index[0] == np.abs(difference).argmax()
    assert bv.compare(fits, criterion="waic").winner == "line"
    assert (
        result.plot().get_xlabel() and result.plot_pointwise().get_ylabel() and "line" in result._repr_html_()
    )


def test_stacked_predictions_are_the_weighted_mixture(fits):
    result, new = (
        bv.compare(fits),
        {name: fit.predict(mean=True)["y"].mean((0, 1)) for name, fit in fits.items()},
    )
    expected = sum(weight * new[name] for name, weight in result.table["weight"].items())
    assert result.predict(mean=True, seed=1)["y"].mean((0, 1)) == pytest.approx(expected, abs=0.02)


def test_identical_models_have_no_winner(fits):
    for seed in range(2, 8):
        result = bv.compare({"a": fits["line"], "b": bv.fit(fits["line"].model, seed=seed)})
        assert result.winner is None and "tiny" in repr(result)


def test_small_sample_gives_warning():
    assert "only 8 rows" in repr(bv.compare({"a": L, "b": L[..., ::-1]}))


def test_unreliable_rows_prevent_winner():
    noisy = L.copy()
    noisy[..., 0] -= np.random.default_rng(1).exponential(3, (4, 250))
    assert bv.compare({"sound": L - 30, "broken": noisy}).winner is None
    assert bv.compare({"sound": L + 30, "broken": noisy}).winner == "sound"
    unreliable = L - np.random.default_rng(1).exponential(3, L.shape)  # loses by LOO, but not by its lppd
    assert "rests on the unreliable" in bv.compare({"sound": L - 3, "broken": unreliable}).verdict


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (build_stored_fit(L[..., 1:], Y8[1:]), build_stored_fit(L[..., :-1], Y8[:-1]), "other rows"),
        (build_stored_fit(L, Y8 + 3), build_stored_fit(L - (Y8 + 3), np.exp(Y8 + 3)), "`a` is the logarithm"),
        (build_stored_fit(L, Y8), build_stored_fit(L, Y8[::-1]), "another order"),
        (L, L[..., 1:], "8 rows"),
    ],
)
def test_fits_to_different_data_are_refused(a, b, reason):
    with pytest.raises(bv.DataError, match=reason):
        bv.compare({"a": a, "b": b})


def test_transformed_response_includes_jacobian():
    y, X = simulate_line(150)
    table = pd.DataFrame({"y": np.exp(y + 3), "x": X[:, 1]})
    models = {"log": bv.regression("log(y) ~ x", table), "family": bv.regression("y ~ x", table, "lognormal")}
    result = bv.compare({name: bv.fit(model, seed=1) for name, model in models.items()})
    assert result.winner is None and result.table["elpd_diff"].min() > -0.3


def test_a_density_does_not_beat_probabilities_of_binary_data():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"y": 1 * (rng.random(300) < 0.05), "x": rng.normal(size=300)})
    fits = {
        family: bv.fit(bv.regression("y ~ x", table, family), seed=1) for family in ("normal", "bernoulli")
    }
    assert bv.loo(fits["normal"]).elpd > 0 and bv.compare(fits).table.index[0] == "bernoulli"


def test_an_expected_level_is_not_mixed_with_probabilities():
    table = {"y": np.arange(30) % 3, "x": np.arange(30) // 10}
    fits = {name: bv.fit(bv.regression("y ~ x", table, name), seed=1) for name in ("ordinal", "categorical")}
    with pytest.raises(bv.DataError, match="mean=False"):
        predict_stacked(fits, dict.fromkeys(fits, 0.5), None, mean=True, seed=1)
