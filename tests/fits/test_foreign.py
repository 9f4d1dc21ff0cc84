"""The groups of another sampler's DataTree are paired by dimension name and label. All data is simulated."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings, strategies as st
from scipy import stats

import bayesvet as bv
from bayesvet.fits.io.external import read_foreign_fit

DIMS = ("chain", "draw", "site", "year")
LABELS = {"chain": [0, 1, 2], "draw": list(range(40)), "site": list("dbac"), "year": [2003, 2001, 2002, 2000]}


def build_groups():
    rng = np.random.default_rng(0)
    y, mu = rng.normal(size=(4, 4)), rng.normal(size=(3, 40, 4, 4))
    variables = {
        "posterior": {"mu": (DIMS, mu)},
        "sample_stats": {"energy": (DIMS[:2], rng.normal(size=(3, 40)))},
        "log_prior": {"mu": (DIMS, stats.norm.logpdf(mu))},
        "log_likelihood": {"y": (DIMS, stats.norm.logpdf(y, mu))},
        "posterior_predictive": {"y": (DIMS, rng.normal(mu))},
        "observed_data": {"y": (DIMS[2:], y)},
    }
    datasets = {group: xr.Dataset(arrays) for group, arrays in variables.items()}
    return {
        group: dataset.assign_coords({dim: LABELS[dim] for dim in dataset.dims})
        for group, dataset in datasets.items()
    }


def read_groups(groups):
    return read_foreign_fit(xr.DataTree.from_dict(groups), "The DataTree")


def assert_fit_equals(fit, groups):
    actual = {"posterior": fit.draws, "sample_stats": fit.stats} | fit.groups
    expected = {group: {name: array.data for name, array in groups[group].items()} for group in groups}
    np.testing.assert_equal(actual, expected)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_permuting_labels_and_axes_of_any_group_changes_nothing(seed):
    rng, groups = np.random.default_rng(seed), build_groups()
    for group in list(groups)[1:]:
        dataset = groups[group].isel(
            {dim: rng.permutation(size) for dim, size in groups[group].sizes.items()}
        )
        axes = (
            list(dataset.dims) if group == "observed_data" else rng.permutation(list(dataset.dims)).tolist()
        )
        groups[group] = dataset.transpose(*axes)
    fit = read_groups(groups)
    assert_fit_equals(fit, build_groups())
    assert {dim: labels.tolist() for dim, labels in fit.coords.items()} == {
        dim: LABELS[dim] for dim in DIMS[2:]
    }


@pytest.mark.parametrize(
    "selection", [{"draw": slice(10, None)}, {"draw": slice(0, None, 3)}, {"chain": [2, 0]}]
)
def test_slicing_the_posterior_slices_every_group(selection):
    groups = build_groups()
    fit = read_groups(groups | {"posterior": groups["posterior"].isel(selection)})
    assert_fit_equals(fit, {group: groups[group].isel(selection, missing_dims="ignore") for group in groups})


def test_thinned_replicates_exclude_the_burn_in_and_keep_the_posterior_whole():
    groups = build_groups()
    groups["posterior"] = groups["posterior"].isel(draw=slice(10, None))
    groups["posterior_predictive"] = groups["posterior_predictive"].isel(draw=slice(0, None, 5))
    fit = read_groups(groups)
    assert fit.shape == (3, 30)
    np.testing.assert_array_equal(
        fit.groups["posterior_predictive"]["y"], groups["posterior_predictive"].y[:, 2:]
    )


def test_outcomes_may_cover_a_subset_of_the_parameters_labels():
    groups = build_groups()
    for group, sites in (("observed_data", "ab"), ("posterior_predictive", "ab"), ("log_likelihood", "ba")):
        groups[group] = groups[group].sel(site=list(sites))
    fit = read_groups(groups)
    assert (fit.labels("mu")[0], fit.coords[fit.dims["y"][0]].tolist()) == ("mu[d, 2003]", ["a", "b"])
    np.testing.assert_array_equal(fit.groups["log_likelihood"]["y"], groups["log_likelihood"].y[:, :, ::-1])


@pytest.mark.parametrize("transposed_group", ["posterior_predictive", "log_likelihood"])
def test_stan_variable_names_are_aligned_with_their_outcome(transposed_group):
    groups = build_groups()
    expected = groups["log_likelihood"].y.data, groups["posterior_predictive"].y.data
    for group, name in (("log_likelihood", "log_lik"), ("posterior_predictive", "y_rep")):
        groups[group] = groups[group].rename(y=name)
    groups[transposed_group] = groups[transposed_group].transpose(..., "site")
    actual = read_groups(groups).groups
    np.testing.assert_equal(
        (actual["log_likelihood"]["log_lik"], actual["posterior_predictive"]["y_rep"]), expected
    )


def test_a_renamed_dimension_is_paired_by_label_unless_its_labels_are_generated():
    groups = build_groups()
    renamed = groups["log_likelihood"].isel(site=[3, 2, 1, 0]).rename(site="plot")
    assert_fit_equals(read_groups(groups | {"log_likelihood": renamed}), groups)
    groups = {group: dataset.assign_coords(site=[2, 0, 3, 1]) for group, dataset in groups.items()}
    generated = groups["log_likelihood"].rename(site="y_dim_0").assign_coords(y_dim_0=range(4))
    assert_fit_equals(read_groups(groups | {"log_likelihood": generated}), groups)


@pytest.mark.parametrize(
    ("group", "transform", "dim"),
    [
        ("sample_stats", lambda dataset: dataset.isel(draw=slice(5, None)), "draw"),
        ("sample_stats", lambda dataset: dataset.assign_coords(chain=[1, 2, 3]), "chain"),
        ("log_likelihood", lambda dataset: dataset.drop_vars("draw").isel(draw=slice(20)), "draw"),
        ("posterior_predictive", lambda dataset: dataset.assign_coords(draw=range(40, 80)), "draw"),
        ("posterior_predictive", lambda dataset: dataset.assign_coords(site=list("dbax")), "site"),
        ("posterior_predictive", lambda dataset: dataset.assign_coords(site=list("dbaa")), "site"),
        ("log_prior", lambda dataset: dataset.isel(year=[0, 1]), "year"),
    ],
)
def test_groups_that_cannot_be_aligned_are_refused(group, transform, dim):
    groups = build_groups()
    with pytest.raises(bv.DataError, match=f"`{dim}` of `{group}`"):
        read_groups(groups | {group: transform(groups[group])})


@pytest.mark.parametrize("group", ["observed_data", "posterior_predictive", "log_likelihood"])
def test_one_outcome_group_in_another_layout_follows_the_other_two(group):
    groups = build_groups()
    del groups["log_prior"]
    groups["posterior"] = groups["posterior"].mean(["site", "year"])
    reordered = groups[group].isel(site=[3, 1, 0, 2]).transpose(..., "site")
    assert_fit_equals(read_groups(groups | {group: reordered}), groups)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize("has_observed_data", [True, False])
def test_two_fits_with_their_rows_in_different_orders_are_compared_by_label(has_observed_data):
    groups = {group: dataset.isel(year=0, missing_dims="ignore") for group, dataset in build_groups().items()}
    if not has_observed_data:
        del groups["observed_data"]
    other = groups | {"log_likelihood": groups["log_likelihood"] / 2}
    reordered = {
        group: dataset.isel(site=[2, 0, 3, 1], missing_dims="ignore") for group, dataset in other.items()
    }
    actual, expected = (
        bv.compare({"a": read_groups(groups), "b": read_groups(second)}).table["se_diff"]
        for second in (reordered, other)
    )
    np.testing.assert_allclose(actual, expected)
