"""A simulated table and the regressions of the saved fits in tests/data. As a script, it writes those files.

The files of format 1 need the code of commit 918658e on PYTHONPATH, that of format 2 the code of commit c54bb30,
and those of format 3 the present code.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bayesvet as bv

DATA = Path(__file__).parent / "data"
_index = np.arange(24)
_z = np.sin(2.3 * _index)
TABLE = pd.DataFrame(
    {
        "x": np.exp(4 * np.cos(1.7 * _index) ** 5),
        "z": _z,
        "near_z": _z + 0.01 * np.cos(5.1 * _index),
        "g": list("abcd" * 6),
        "y": np.exp(2 * _z + np.cos(3.7 * _index)),
        "share": 0.5 + 0.3 * _z + 0.1 * np.cos(3.7 * _index),
        "count": np.round(np.exp(3 * _z)),
        "n": 25 + _index,
        "grade": np.digitize(_z + 0.3 * np.cos(3.7 * _index), [-0.4, 0.4]),
    },
    index=[f"Patient {index}" for index in _index],
)
WEIGHTS = 1.0 + _index % 3
FORMULAS = {
    "normal": "y ~ z + near_z + (z | g)",
    "student_t": "y ~ x + g * z; sigma ~ z + near_z",
    "lognormal": "y ~ poly(z, 2) + I(2 * z) + (x || g)",
    "gamma": "y ~ bs(z, df=4) + x",
    "beta": "share ~ 0 + g + scale(x)",
    "bernoulli": "grade > 0 ~ z + x",
    "binomial": "cbind(count, n - count) ~ ns(z, 3)",
    "beta_binomial": "count | trials(n) ~ 0 + z + x",
    "poisson": "count ~ z + offset(log(n)) + (1 | g)",
    "negative_binomial": "count ~ z + z:x",
    "zero_inflated_poisson": "count ~ z; zi ~ x",
    "zero_inflated_negative_binomial": "count ~ z + center(x)",
    "ordinal": "grade ~ z + x",
    "categorical": "g ~ z + x",
}

# name: formula, family and options. Each loads only if its likelihood and priors are rebuilt exactly.
FORMAT_3_MODELS = {
    "survival": ("y | event(n < 44) ~ s(z, k=5) + mo(grade)", "cox", {}),
    "serial": ("log(y) ~ gp(z, k=8) + ar(n)", "normal", {}),
    "survey": (
        "count | survey_weights(n) ~ z + near_z + C(g, Sum)",
        "hurdle_poisson",
        {"link": "softplus", "priors": {"coefficients": "R2D2()"}},
    ),
    "marginalised": ("y ~ z + (1 | I(floor(n / 2)))", "normal", {}),
}


def build_mixed_model():
    """Return a regression whose default priors differ between formats 1 and 2."""
    return bv.regression(
        "count ~ z + x + (1 | g)", TABLE, "poisson", priors={"sd": "Normal(0, 1)"}, prior_scale=2
    )


def list_prior_arguments(model):
    return {
        name: [float(node.value) for node in choice.prior.get_argument_nodes()]
        for name, choice in model.priors.items()
    }


def write_fixtures(format_version):
    def save_fit(model, name, **options):
        bv.fit(model, seed=1, chains=2, draws=20, **options).save(DATA / name)

    if format_version == 3:
        for name, (formula, family, options) in FORMAT_3_MODELS.items():
            save_fit(bv.regression(formula, TABLE, family, **options), f"format_3_{name}.nc")
        return
    model = build_mixed_model()
    if format_version == 2:
        save_fit(
            model.with_weights({"count": WEIGHTS}).with_priors({"x": "StudentT(4, 0, 1)"}), "format_2.nc"
        )
        return
    save_fit(model, "format_1_tempered.nc", temper=0.5)
    save_fit(model.with_weights({"count": WEIGHTS}), "format_1_weighted.nc")
    save_fit(
        bv.regression("y ~ z %in% (n + I(n > 30)) + offset(z) + offset(z)", TABLE), "format_1_algebra.nc"
    )
    save_fit(bv.regression("y ~ pi", TABLE.assign(pi=_z)), "format_1_pi.nc")
    models = {family: bv.regression(formula, TABLE, family) for family, formula in FORMULAS.items()}
    priors = {family: list_prior_arguments(model) for family, model in models.items()}
    (DATA / "format_1_priors.json").write_text(json.dumps(priors) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_fixtures(int(sys.argv[1]))
