"""Write questions.csv: simulated counts of the questions that 40 students asked in each of 10 weeks.

Each student has lectures in some weeks and seminars in the others. Seminars draw about 65% more questions, and the
rate falls by 4% a week. Students differ in how much they ask, and so do one student's weeks, so the counts are
overdispersed relative to a Poisson distribution.
"""

from pathlib import Path

import numpy as np
import pandas as pd

STUDENT_COUNT, WEEK_COUNT = 40, 10
INTERCEPT, SEMINAR, WEEKLY_CHANGE = 1.2, 0.5, -0.04  # on the log scale
STUDENT_SD, SHAPE = 0.4, 3.0


def simulate_questions(seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    week, student = np.divmod(np.arange(WEEK_COUNT * STUDENT_COUNT), STUDENT_COUNT)
    seminar = rng.random(len(week)) < 0.5
    student_effects = rng.normal(0, STUDENT_SD, STUDENT_COUNT)
    mean = np.exp(INTERCEPT + SEMINAR * seminar + WEEKLY_CHANGE * (week + 1) + student_effects[student])
    return pd.DataFrame(
        {
            "student": [f"s{index + 1:02}" for index in student],
            "week": week + 1,
            "format": np.where(seminar, "seminar", "lecture"),
            "questions": rng.negative_binomial(SHAPE, SHAPE / (SHAPE + mean)),
        }
    )


if __name__ == "__main__":
    simulate_questions().to_csv(Path(__file__).with_name("questions.csv"), index=False, lineterminator="\n")
