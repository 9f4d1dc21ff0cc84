"""Rasch and two-parameter logistic models of simulated answers by 200 students to 12 questions.

The Rasch model assumes equal discrimination for all questions. Here it varies. The test quantity that
detects this is the standard deviation, over questions, of the item-rest correlation.
"""

import numpy as np
from scipy.special import expit

import bayesvet as bv

STUDENT_COUNT, QUESTION_COUNT = 200, 12


def simulate_answers(seed=1):
    rng = np.random.default_rng(seed)
    ability = rng.normal(size=(STUDENT_COUNT, 1))
    difficulty = rng.normal(0, 0.8, QUESTION_COUNT)
    discrimination = np.geomspace(0.3, 3, QUESTION_COUNT)
    return rng.binomial(1, expit(discrimination * (ability - difficulty)))


@bv.model
def item_response(correct, equal_discrimination):
    student_count, question_count = correct.shape
    ability = bv.param("ability", bv.Normal(0, 1), shape=student_count)
    easiness = bv.param("easiness", bv.Normal(0, 2), shape=question_count)
    discrimination = bv.param(
        "discrimination", bv.LogNormal(0, 0.7), shape=() if equal_discrimination else question_count
    )
    bv.observe("correct", bv.Bernoulli(logit=easiness + discrimination * ability[:, None]), correct)


def item_rest_correlation_sd(correct):
    rest = correct.sum(axis=1, keepdims=True) - correct
    covariance = (correct * rest).mean(axis=0) - correct.mean(axis=0) * rest.mean(axis=0)
    return np.std(covariance / (correct.std(axis=0) * rest.std(axis=0)))


answers = simulate_answers()
fits = {
    "rasch": bv.fit(item_response(answers, equal_discrimination=True), seed=1),
    "two-parameter": bv.fit(item_response(answers, equal_discrimination=False), seed=1),
}
for name, fit in fits.items():
    print(name, bv.summary(fit, ["discrimination"]), sep="\n", end="\n\n")
    print(bv.ppc(fit, item_rest_correlation_sd, seed=1), end="\n\n")
print(bv.compare(fits, seed=1))
