"""NumPyro's NUTS, HMC, SVI and Laplace in float64. Whole runs are compiled ahead, so that compiling is not timed."""

import pickle

import jax
import numpy as np
import numpyro
import simulated
from jax.scipy.optimize import minimize
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import HMC, MCMC, NUTS, SVI, TraceMeanField_ELBO, autoguide, init_to_median
from numpyro.infer.util import potential_energy

from peers import numpyro_models

CHAINS = 4
LENGTHS = {"num_warmup": 1000, "num_samples": 1000, "progress_bar": False}
numpyro.set_host_device_count(CHAINS)
numpyro.enable_x64()
numpyro.enable_validation(False)

_compiled = {}


def prepare_sample(model, data, parameters, seed, cores):
    """Run one chain per JAX device; the devices share the process's cores."""

    def run_chain(key):
        mcmc = MCMC(NUTS(getattr(numpyro_models, model)), **LENGTHS)
        mcmc.run(key, **data)
        return {name: mcmc.get_samples()[name] for name in parameters}

    keys = _split_keys(seed)
    key = pickle.dumps((model, data))
    if key not in _compiled:
        _compiled[key] = jax.pmap(run_chain).lower(keys).compile()
    return lambda: jax.tree.map(np.asarray, _compiled[key](keys))


def prepare_svi(X, y, group, groups, steps, batch, seed):
    """Run mean-field SVI with Adam, its learning rate decaying geometrically to 0.01 / steps; return the medians.

    Minibatches are consecutive rows, which is valid as the rows are in random order, and is faster and less
    noisy than NumPyro's own subsampling.
    """
    rows = len(y)
    model = numpyro_models.large_logistic
    guide = autoguide.AutoNormal(model, init_loc_fn=init_to_median, init_scale=0.01)
    optimiser = numpyro.optim.Adam(lambda step: 0.05 * (0.2 / steps) ** (step / steps), b2=0.99)
    inference = SVI(model, guide, optimiser, TraceMeanField_ELBO(), groups=groups, rows=rows)
    batches = jax.device_put([array.reshape(-1, batch, *array.shape[1:]) for array in (X, y, group)])
    start = inference.init(jax.random.key(seed), *(array[0] for array in batches))

    def optimise(state, batches):
        def update(step, state):
            return inference.update(state, *(array[step % len(array)] for array in batches))[0]

        return guide.median(inference.get_params(jax.lax.fori_loop(0, steps, update, state)))

    compiled = jax.jit(optimise).lower(start, batches).compile()
    return lambda: jax.tree.map(np.asarray, compiled(start, batches))


def _run_study_chain(kernel, rows, key, state=None, **options):
    """Run one chain of the model of features.py. Given a `state`, continue from it without warm-up."""
    data = simulated.simulate_study(rows)
    mcmc = MCMC(kernel(lambda: numpyro_models.large_logistic(**data, rows=rows), **options), **LENGTHS)
    mcmc.post_warmup_state = state
    mcmc.run(key)
    return mcmc


def _compile_chains(run_chain, inputs):
    """Return a function that maps `chain` over `inputs` and returns the first slope's mean and ESS."""
    compiled = (
        jax.pmap(lambda chain_input: run_chain(chain_input).get_samples()["beta"][:, 0])
        .lower(inputs)
        .compile()
    )

    def run():
        draws = np.asarray(compiled(inputs))
        return [float(draws.mean()), round(float(effective_sample_size(draws)))]

    return run


def _split_keys(seed):
    return jax.random.split(jax.random.key(seed), CHAINS)


def prepare_hmc(seed, rows):
    """Use bayesvet's mean number of leapfrog steps. With 16, trajectories can return to their start."""
    options = {"num_steps": 3, "trajectory_length": None}
    return _compile_chains(lambda key: _run_study_chain(HMC, rows, key, **options), _split_keys(seed))


def prepare_extend(seed, rows):
    states = jax.pmap(lambda key: _run_study_chain(NUTS, rows, key).last_state)(_split_keys(seed))
    return _compile_chains(lambda state: _run_study_chain(NUTS, rows, state.rng_key, state), states)


def prepare_laplace(seed, rows):
    """Use BFGS and the Hessian, as in NumPyro's `AutoLaplaceApproximation`, but compiled as a whole."""

    def approximate(key, X, y):
        def compute_energy(x):
            values = {"alpha": x[0], "beta": x[1:]}
            return potential_energy(numpyro_models.large_logistic, (X, y, None, 0, rows), {}, values)

        start = np.full(X.shape[1] + 1, 0.01)  # At a logit of exactly 0, the gradient is wrong.
        mode = minimize(lambda x: compute_energy(x) / rows, start, method="BFGS").x
        covariance = jax.numpy.linalg.inv(jax.hessian(compute_energy)(mode))
        return jax.random.multivariate_normal(key, mode, covariance, (4000,))[:, 1]

    data = simulated.simulate_study(rows)
    inputs = jax.device_put((jax.random.key(seed), data["X"], data["y"]))
    compiled = jax.jit(approximate).lower(*inputs).compile()

    def run():
        draws = np.asarray(compiled(*inputs))
        return [float(draws.mean()), float(draws.std())]

    return run


def warm_up():
    prepare_sample("eight_schools", {"y": np.zeros(1), "sigma": np.ones(1)}, ["mu"], seed=0, cores=1)()
