"""Stan's NUTS through stanli in its fast mode. Translating the program, a few milliseconds, is timed."""

from pathlib import Path

import stanli

PROGRAM_DIRECTORY = Path(__file__).parent / "stan"

# The type of y, and the likelihood. `base` is the centred intercept plus the group effects.
FAMILIES = {
    "normal": ("vector[N]", "normal_id_glm(X, base, b, sigma)"),
    "bernoulli": ("array[N] int", "bernoulli_logit_glm(X, base, b)"),
    "poisson": ("array[N] int", "poisson_log_glm(X, base, b)"),
    "negative_binomial": ("array[N] int", "neg_binomial_2_log_glm(X, base, b, shape)"),
    "gamma": ("vector[N]", "gamma(shape, shape * exp(-(base + X * b)))"),
    "ordinal": ("array[N] int", "ordered_logistic_glm(X, b, centre)"),
}


def generate_regression(family, y, X, means, sds, groups):
    """Return the Stan program and data of a model of untuned.py."""
    response, likelihood = FAMILIES[family]
    data = {"N": len(y), "K": X.shape[1], "X": X, "means": means, "sds": sds, "y": y}
    inputs = ["int N, K", "matrix[N, K] X", "row_vector[K] means", "vector[K] sds", f"{response} y"]
    parameters, derived, terms = ["vector[K] b"], ["vector[K] beta = b ./ sds"], ["b ~ normal(0, 2.5 * sds)"]
    if family == "ordinal":
        data["y"] = y + 1  # Stan's categories are one-based.
        parameters.append(f"ordered[{y.max()}] centre")
        derived.append(f"vector[{y.max()}] cutpoints = centre + means * beta")
        terms.append("target += normal_lupdf(cutpoints | 0, 5)")
    else:
        parameters.append("real centre")
        derived.append("real Intercept = centre - means * beta")
        terms.append("target += normal_lupdf(Intercept | 0, 5)")
    for name, prior in (("sigma", "normal(0, 2.5)"), ("shape", "exponential(0.1)")):
        if name in likelihood:
            parameters.append(f"real<lower=0> {name}")
            terms.append(f"{name} ~ {prior}")

    base = "centre"
    for name, index, size, slope, centred in groups:
        effects, sd = f"effects_{name}", f"sd_{name}"
        inputs.append(f"array[N] int index_{name}")
        data[f"index_{name}"] = index + 1
        terms.append(f"{sd} ~ normal(0, 2.5)")
        if slope is None:
            scaling = "" if centred else f"<multiplier={sd}>"
            parameters += [f"real<lower=0> {sd}", f"vector{scaling}[{size}] {effects}"]
            terms.append(f"{effects} ~ normal(0, {sd})")
            base += f" + {effects}[index_{name}]"
        else:
            inputs.append("vector[N] slope")
            data["slope"] = slope
            parameters += [f"vector<lower=0>[2] {sd}", "cholesky_factor_corr[2] L", f"matrix[{size}, 2] z"]
            derived.append(f"matrix[{size}, 2] {effects} = z * diag_pre_multiply({sd}, L)'")
            derived.append(f"real cor_{name} = L[2, 1]")
            terms += ["L ~ lkj_corr_cholesky(2)", "to_vector(z) ~ std_normal()"]
            base += f" + col({effects}, 1)[index_{name}] + col({effects}, 2)[index_{name}] .* slope"
    terms.append("y ~ " + likelihood.replace("base", base))

    blocks = {"data": inputs, "parameters": parameters, "transformed parameters": derived, "model": terms}
    return "\n".join(f"{block} {{ {'; '.join(lines)}; }}" for block, lines in blocks.items()), data


def prepare_sample(model, data, parameters, seed, cores, metric):
    if model == "regression":
        program, data = generate_regression(**data)
    else:
        program = (PROGRAM_DIRECTORY / f"{model}.stan").read_text()
        data = {"N": len(next(iter(data.values())))} | data
    return prepare_sample_program(program, data, parameters, seed, cores, metric)


def prepare_sample_program(program, data, parameters, seed, cores, metric):
    def run():
        compiled = stanli.Model(stan_code=program, data=data, fast_math=True)
        fit = compiled.sample(seed=seed, metric=metric, parallel_chains=cores, refresh=0)
        return {name: fit.draws(name) for name in parameters}

    return run


def warm_up():
    program = "parameters { real x; } model { x ~ std_normal(); }"
    stanli.Model(stan_code=program, data={}, fast_math=True).sample(refresh=0)
