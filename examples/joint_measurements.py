"""One model of three kinds of simulated measurement on the same 150 students.

Engagement is a latent variable, measured by four quiz scores, the number of questions asked, and how many
of 20 homework sheets were handed in. Each outcome gets its own checks. The comparison asks whether the other two help
to predict the questions.
"""

import numpy as np
from scipy.special import expit

import bayesvet as bv

STUDENT_COUNT, QUIZ_COUNT, SHEET_COUNT = 150, 4, 20


def simulate_data(seed=1):
    rng = np.random.default_rng(seed)
    engagement = rng.normal(size=STUDENT_COUNT)
    return {
        "scores": rng.normal(60 + 8 * engagement[:, None], 10, (STUDENT_COUNT, QUIZ_COUNT)),
        "questions": rng.poisson(np.exp(1.2 + 0.5 * engagement)),
        "homework": rng.binomial(SHEET_COUNT, expit(0.8 + 0.6 * engagement)),
    }


@bv.model
def classroom(scores, questions, homework, questions_show_engagement=True):
    engagement = bv.param("engagement", bv.Normal(0, 1), shape=len(scores))

    score_intercept = bv.param("score_intercept", bv.Normal(50, 25))
    score_slope = bv.param("score_slope", bv.HalfNormal(15))  # positive, which fixes the sign of engagement
    sigma = bv.param("sigma", bv.HalfNormal(20))
    bv.observe("scores", bv.Normal(score_intercept + score_slope * engagement[:, None], sigma), scores)

    homework_intercept = bv.param("homework_intercept", bv.Normal(0, 2))
    homework_slope = bv.param("homework_slope", bv.HalfNormal(1))
    bv.observe(
        "homework", bv.Binomial(SHEET_COUNT, logit=homework_intercept + homework_slope * engagement), homework
    )

    log_mean = bv.param("question_intercept", bv.Normal(1, 2))
    if questions_show_engagement:
        log_mean = log_mean + bv.param("question_slope", bv.Normal(0, 1)) * engagement
    bv.observe("questions", bv.Poisson(log_mean=log_mean), questions)


data = simulate_data()
joint = bv.fit(classroom(**data), seed=1)
print(bv.summary(joint, [name for name in joint.names if name != "engagement"]), end="\n\n")
for variable in data:
    print(bv.ppc(joint, "variance", variable=variable, seed=1), end="\n\n")

separate = bv.fit(classroom(**data, questions_show_engagement=False), seed=1)
print(bv.compare({"joint": joint, "separate": separate}, variables="questions", seed=1))
