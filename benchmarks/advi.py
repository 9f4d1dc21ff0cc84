"""ADVI compared with NumPyro's SVI, on simulated logistic regressions of a million rows and 20 predictors.

The error of a fit is in posterior sds: the largest over the coefficients' means or, if larger, the root mean
square over the group effects' means. SVI's steps are doubled until it is as accurate as bayesvet, or within
ERROR_TOLERANCE if that is larger; only the last run counts, at the faster batch size.
"""

import math

import numpy as np
import simulated
from harness import format_table
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import expit, log_expit, softmax

ROW_COUNT, PREDICTOR_COUNT = 1_000_000, 20
CASES = {"logistic": 0, "logistic_groups": 10_000}
ERROR_TOLERANCE = 0.2
BATCH_SIZES = (2_000, 100_000)
INITIAL_STEP_COUNT = 500


def compute_reference_posterior(X, y, group, groups, iteration_count=10, node_count=7):
    """Compute means and sds by Newton's method on the marginal likelihood; the prior is negligible at this size.

    Each group effect is integrated out by adaptive Gauss-Hermite quadrature, and their sd is found by EM.
    """
    design = np.column_stack([np.ones(len(y)), X])
    coefficients, effects, tau = np.zeros(design.shape[1]), np.zeros(groups), 1.0
    nodes, node_weights = hermegauss(node_count)
    for _ in range(iteration_count):
        fixed = design @ coefficients
        p = expit(fixed + effects[group] if groups else fixed)
        weighted = design.T * (p * (1 - p))
        information = weighted @ design
        if groups:
            precision = np.bincount(group, p * (1 - p)) + tau**-2
            cross = np.array([np.bincount(group, row) for row in weighted])
            information -= cross / precision @ cross.T
            mode = effects + (np.bincount(group, y - p) - effects / tau**2) / precision
            grid = mode + nodes[:, None] / np.sqrt(precision)
            logits = fixed + grid[:, group]
            log_mass = np.array([np.bincount(group, row) for row in log_expit((2 * y - 1) * logits)])
            log_mass += (np.log(node_weights) + nodes**2 / 2)[:, None] - (grid / tau) ** 2 / 2
            mass = softmax(log_mass, axis=0)
            effects, tau = (mass * grid).sum(0), np.sqrt((mass * grid**2).sum(0).mean())
            p = (mass[:, group] * expit(logits)).sum(0)
        coefficients += np.linalg.solve(information, design.T @ (y - p))
    exact = {"coefficients": (coefficients, np.sqrt(np.diag(np.linalg.inv(information))))}
    return exact | ({"effects": (effects, precision**-0.5)} if groups else {})


def compute_error(timing, exact):
    if timing.error:
        return math.nan
    means = timing.value | {"coefficients": np.append(timing.value["alpha"], timing.value["beta"])}
    z = {name: (means[name] - mean) / sd for name, (mean, sd) in exact.items()}
    return float(np.max([np.abs(z["coefficients"]).max(), np.sqrt(np.mean(np.square(z.get("effects", 0))))]))


def benchmark_case(session, name):
    data = simulated.simulate_logistic(ROW_COUNT, PREDICTOR_COUNT, CASES[name])
    exact = compute_reference_posterior(**data)

    def time_fit(module, task, timeout=None, **settings):
        timing = session.time_task(module, task, timeout, **data, **settings)
        error = compute_error(timing, exact)
        result = {"seconds": timing.seconds, "sds_off": error, "peak_mb": timing.peak_mb}
        session.record(case=name, sampler=task, **settings, **result, error=timing.error)
        return result

    runs = [time_fit("bayesvet_tasks", "advi", seed=seed) for seed in session.seeds]
    seconds, bayesvet_error = (np.median([run[key] for run in runs]) for key in ("seconds", "sds_off"))
    timeout = session.get_timeout(60)
    targets = (bayesvet_error, np.fmax(bayesvet_error, ERROR_TOLERANCE))
    peer_seconds = [timeout] * len(targets)
    for batch in BATCH_SIZES:
        steps, svi_error = INITIAL_STEP_COUNT, math.inf
        while svi_error > bayesvet_error:
            run = time_fit("peers.with_numpyro", "svi", peer_seconds[0], steps=steps, batch=batch, seed=1)
            svi_error, steps = run["sds_off"], 2 * steps
            peer_seconds = [
                min(best, run["seconds"]) if svi_error <= target else best
                for best, target in zip(peer_seconds, targets, strict=True)
            ]
    note = f"SVI timed out at {timeout:g} s: that ratio is a lower bound" if timeout in peer_seconds else ""
    peer_cells = [cell for svi_seconds in peer_seconds for cell in (svi_seconds, svi_seconds / seconds)]
    return [name, seconds, bayesvet_error, runs[-1]["peak_mb"], *peer_cells, note]


def run_suite(session):
    rows = [benchmark_case(session, name) for name in session.select_rows(CASES)]
    header = ["model", "bayesvet s", "error (sds)", "peak MB"]
    header += ["SVI s, same error", "ratio", f"SVI s, error {ERROR_TOLERANCE}", "ratio", "note"]
    return format_table(header, rows)
