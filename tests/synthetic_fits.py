"""Fits whose draws are plausible parameter values rather than a posterior, to test functions of draws quickly."""

import numpy as np
from simulated_draws import build_arbitrary_fit

import bayesvet as bv
from bayesvet.models.evaluation import evaluate_at_draws


def create_fit(model, *, shape=(2, 12), values=None):
    """Return an arbitrary fit of `model`, with its derived quantities. `values` sets some draws, by reported name."""
    draws = build_arbitrary_fit(model, shape=shape).draws
    reported = {name: x.reshape(-1, *x.shape[2:]) for name, x in draws.items()}
    for name, value in (values or {}).items():
        reported[name] = np.broadcast_to(value, reported[name].shape) * 1.0
    derived = evaluate_at_draws(model, list(model.derived.values()), model.join_named_elements(reported))
    reported |= dict(zip(model.derived, derived, strict=True))
    return bv.Fit({name: x.reshape(*shape, *x.shape[1:]) for name, x in reported.items()}, model=model)


def get_draws(fit, name):
    """Return the draws of `name` as (draw, 1) for a scalar, and else as (draw, ...)."""
    return fit[name].reshape(-1, *(fit[name].shape[2:] or (1,)))


def assert_draws_equal(result, expected, tolerance=1e-9):
    """Compare the draws of `result` with `expected` (draw, ...), relative to the largest value of each quantity."""
    actual = result.draws.reshape(-1, result.draws.shape[2])
    expected = np.reshape(expected, actual.shape)
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected).max(axis=0), 1e-3)
    assert errors.max() < tolerance
