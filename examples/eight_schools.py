"""A hierarchical model of coaching experiments in eight schools (data: Rubin, 1981).

Eight estimates identify the between-school standard deviation weakly, so the main check is the sensitivity of the
conclusions to its prior.
"""

import numpy as np

import bayesvet as bv

SCHOOLS = list("ABCDEFGH")
EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18])


@bv.model
def schools(y, sigma, tau_scale=5):
    mu = bv.param("mu", bv.Normal(0, 5))
    tau = bv.param("tau", bv.HalfCauchy(tau_scale))
    theta = bv.param("theta", bv.Normal(mu, tau), dims={"school": SCHOOLS})
    bv.observe("y", bv.Normal(theta, sigma), y, dims="school")


fit = bv.fit(schools(EFFECTS, STANDARD_ERRORS), seed=1)
print(bv.summary(fit), end="\n\n")

# Is school A's 28 points more than the model expects of the best of eight?
print(bv.ppc(fit, "max", seed=1), end="\n\n")

alternatives = {
    "similar schools": schools(EFFECTS, STANDARD_ERRORS, tau_scale=1),
    "diverse schools": schools(EFFECTS, STANDARD_ERRORS, tau_scale=25),
}
print(bv.sensitivity(fit, alternatives=alternatives, seed=1))
