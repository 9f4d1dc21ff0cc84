"""Stan's CSV dialects, in simulated files whose `mu` is the iteration: negative in warm-up, where all diverge."""

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.cli.saved_fits import load_fits

HEADER = "lp__,treedepth__,divergent__,mu"


def write_chain(path, dialect, *, thin=1, save_warmup=True, has_marker=True, draw_count=10, max_depth=10):
    """Write 10 warm-up iterations and `draw_count` draws. If `save_warmup` is None, they are saved unannounced."""
    if dialect == "rstan":
        settings = {
            "iter": 10 + draw_count,
            "warmup": 10,
            "max_treedepth": max_depth,
            "sampler_t": "NUTS(diag_e)",
        }
    else:
        settings = {"method": "sample", "num_samples": draw_count, "num_warmup": 10, "max_depth": max_depth}
    settings |= {"thin": thin, "stan_version_major": 2}
    settings |= {} if save_warmup is None else {"save_warmup": int(save_warmup)}
    lines = [f"# {name}{'=' if dialect == 'rstan' else ' = '}{value}" for name, value in settings.items()]
    lines += [HEADER, *(f"0,1,1,{mu}" for mu in range(-10, 0, thin) if save_warmup is not False)]
    lines += ["# Adaptation terminated"] if has_marker else []
    lines += [f"{sum(path.name.encode())},5,0,{mu}" for mu in range(0, draw_count, thin)]
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize("dialect", ["rstan", "cmdstan"])
@pytest.mark.parametrize("thin", [1, 3])
@pytest.mark.parametrize("save_warmup", [True, False, None])
@pytest.mark.parametrize("has_marker", [True, False])
def test_warmup_is_never_read_as_draws(tmp_path, dialect, thin, save_warmup, has_marker):
    options = {"thin": thin, "save_warmup": save_warmup, "has_marker": has_marker}
    fit = bv.load([write_chain(tmp_path / f"{chain}.csv", dialect, **options) for chain in "12"])
    assert fit["mu"].tolist() == [list(range(0, 10, thin))] * 2
    assert not fit.stats["diverging"].any()
    assert fit.run.method.lower() == dialect


@pytest.mark.parametrize("dialect", ["rstan", "cmdstan"])
@pytest.mark.parametrize("has_marker", [True, False])
def test_a_file_truncated_at_any_byte_of_its_rows_is_refused(tmp_path, dialect, has_marker):
    path = write_chain(tmp_path / "1.csv", dialect, has_marker=has_marker, draw_count=12)
    text = path.read_text()
    for length in range(text.index(HEADER), len(text)):
        path.write_text(text[:length])
        with pytest.raises(bv.DataError):
            bv.load(path)


def test_each_chain_has_its_own_maximum_tree_depth(tmp_path):
    fit = bv.load([write_chain(tmp_path / f"{depth}.csv", "rstan", max_depth=depth) for depth in (6, 5)])
    np.testing.assert_array_equal(fit.stats["reached_max_treedepth"].sum(axis=1), [0, 10])


def test_unequal_and_repeated_chains_are_refused(tmp_path):
    first, second = (write_chain(tmp_path / f"{chain}.csv", "rstan") for chain in "12")
    with pytest.raises(bv.DataError, match="holds 12 draws after warm-up .* holds 10"):
        bv.load([first, write_chain(tmp_path / "3.csv", "rstan", draw_count=12)])
    with pytest.raises(bv.DataError, match="same draws"):
        bv.load([first, second, second])


@pytest.mark.parametrize(
    ("comment", "header", "expected"),
    [
        ("# method = variational", "lp__,log_p__,log_g__,mu", "`variational`"),
        ("# method = pathfinder", "lp_approx__,lp__,path__,mu", "`pathfinder`"),
        ("# method = laplace", "log_p__,log_q__,mu,sigma", "`laplace`"),
        ("# algorithm=meanfield", "lp__,a,b,c", "`variational`"),
        ("# algorithm=LBFGS", "lp__,a,b,c", "`optimize`"),
        ("", "lp__,log_p__,log_g__,mu", "`variational`"),
        ("# method = sample", "lp__,mu,p_mu,g_mu", "diagnostic file"),
        ("", "lp__,chain__,iter__,mu", "several chains"),
    ],
)
def test_output_that_is_not_one_markov_chain_is_refused(tmp_path, comment, header, expected):
    (tmp_path / "1.csv").write_text(f"{comment}\n{header}\n0,1,2,3\n0,2,3,4\n")
    with pytest.raises(bv.DataError, match=expected):
        bv.load(tmp_path / "1.csv")


def test_the_command_line_separates_rstan_runs_by_their_columns(tmp_path):
    paths = [write_chain(tmp_path / f"{chain}.csv", "rstan") for chain in "123"]
    paths[2].write_text(paths[2].read_text().replace(",mu", ",theta"))
    fits = load_fits(list(map(str, paths))).values()
    assert [(fit.names, fit.shape) for fit in fits] == [(["mu"], (2, 10)), (["theta"], (1, 10))]
