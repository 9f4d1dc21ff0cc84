import time
from dataclasses import replace

import formulaic
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline, CubicSpline

from bayesvet.errors import BayesvetError, BayesvetWarning, DataError, FormulaError, LimitError
from bayesvet.formula.evaluator import Evaluator
from bayesvet.formula.model_formula import parse_formula
from bayesvet.formula.model_frame import build_model_frame, build_prediction_frame
from bayesvet.formula.parsing.algebra import format_product
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.predictor import LinearPredictor

BASE = pd.DataFrame({"y": [1, 2, 3, 4], "x": [1, 2, 3, 6], "g": list("abca")})
_generator = np.random.default_rng(0)
SIMULATED = pd.DataFrame(
    {name: _generator.uniform(1, 3, 60) for name in "yxz"}
    | {
        name: _generator.choice(list(levels), 60)
        for name, levels in (("a", "pq"), ("b", "rst"), ("g", "uvw"))
    }
)


def build_predictor(text, table=SIMULATED, new_table=None, functions=None):
    formula = parse_formula(text, list(table.columns))
    rows, _ = build_model_frame(formula, table)
    evaluator = Evaluator(rows, functions or {})
    fitted = LinearPredictor.build(formula.predictors[MEAN], evaluator)
    if new_table is None:
        return fitted
    new_evaluator = evaluator.with_rows(
        build_prediction_frame(pd.DataFrame(new_table), new_table, rows.columns)
    )
    return LinearPredictor.build(fitted.terms, new_evaluator, fitted)


def build_matrix(*arguments, **options):
    return build_predictor(*arguments, **options).designs[0]


@pytest.mark.parametrize(
    "right",
    [
        *(
            "x + a + b",
            "0 + x + b + a",
            "b - 1",
            "-1 + x",
            "a * b",
            "a:b",
            "0 + a:b",
            "x:b",
            "x * b - x",
            "a / b",
        ),
        *("(x + a + b)^2", "(a + b):x + z", "x * z * a", "b %in% a + a", "1", "np.log(x) + I(x * z)"),
    ],
)
def test_columns_equal_those_of_formulaics_own_parser(right):
    expected = formulaic.model_matrix(right.replace("^", "**"), SIMULATED)
    matrix = build_matrix(f"y ~ {right}")
    assert matrix.has_intercept == ("Intercept" in expected)
    expected = {frozenset(name.split(":")): expected[name] for name in expected if name != "Intercept"}
    assert len(matrix.names) == len(expected)
    for name, column in zip(matrix.names, matrix.values.T, strict=True):
        np.testing.assert_allclose(column, expected[frozenset(name.split(":"))])


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("(1 | g)", [("g", True, [], True)]),
        ("x + (x | g)", [("g", True, ["x"], True)]),
        ("(0 + x | g) + (x || a)", [("g", False, ["x"], True), ("a", True, ["x"], False)]),
        ("(1 | a/b/g)", [(name, True, [], True) for name in ("a", "a:b", "a:b:g")]),
        ("(x * z - 1 | a:b)", [("a:b", False, ["x", "z", "x:z"], True)]),
    ],
)
def test_group_terms_expand_as_in_lme4(right, expected):
    population, *terms = parse_formula(f"y ~ {right}").predictors[MEAN]
    actual = [
        (
            format_product(group.factor),
            group.has_intercept,
            list(map(format_product, group.products)),
            group.is_correlated,
        )
        for group in (term.syntax for term in terms)
    ]
    assert population.has_intercept and actual == expected


def test_nested_groups_are_the_combinations_that_occur():
    table = pd.DataFrame({"y": range(5), "school": [2, 10, 2, 10, 2], "room": list("aabaa")})
    groups = build_predictor("y ~ (1 | school/room)", table).designs[2].groups
    assert (groups.levels, groups.codes.tolist()) == (("2:a", "2:b", "10:a"), [0, 2, 1, 2, 0])


def test_the_dot_leaves_out_the_response_groups_and_offsets():
    predictor = build_predictor("log(y) ~ . - b + (1 | g) + offset(log(z))")
    assert predictor.designs[0].names == ("x", "a[T.q]")
    np.testing.assert_allclose(predictor.compute_offset(), np.log(SIMULATED["z"]))


def test_arithmetic_follows_the_usual_precedence():
    x, z, a = SIMULATED["x"], SIMULATED["z"], SIMULATED["a"]
    matrix = build_matrix(
        "y ~ I(-x^2 + 2 * z / 4 - 1) + I(2^-x) + I(x > 2 & a != 'p' | z < 1.2) + I(b %in% c('r', 't'))"
    )
    expected = [-(x**2) + z / 2 - 1, 2.0**-x, (x > 2) & (a != "p") | (z < 1.2), SIMULATED["b"] != "s"]
    np.testing.assert_allclose(matrix.values, np.column_stack(expected))


def test_transforms_are_remembered_for_new_rows():
    # R's scale(x) and poly(x, 2) in the fourth row.
    np.testing.assert_allclose(build_matrix("y ~ scale(x)", BASE, {"x": [6]}).values, [[1.38873]], atol=1e-5)
    values = build_matrix("y ~ poly(x,2)", BASE, {"x": [6]}).values
    np.testing.assert_allclose(values, [[0.801784, 0.323080]], atol=1e-6)
    right = "y ~ bs(x, 5) * a + ns(log(z), df=3) + center(x):C(b, reference='t')"
    new_matrix = build_matrix(right, new_table=SIMULATED.loc[[7], list("xzab")].to_dict("list"))
    np.testing.assert_allclose(new_matrix.values, build_matrix(right).values[[7]], atol=1e-12)


def test_splines_equal_scipys():
    x = SIMULATED["x"].to_numpy()
    knots = np.quantile(x, [0, 1 / 3, 2 / 3, 1])
    basis = BSpline.design_matrix(x, np.pad(knots, 3, mode="edge"), 3).toarray()
    np.testing.assert_allclose(build_matrix("y ~ bs(x, df=5)").values, basis[:, 1:], atol=1e-12)
    natural = CubicSpline(knots, np.eye(4), bc_type="natural")
    np.testing.assert_allclose(build_matrix("y ~ ns(x, 3)").values, natural(x)[:, 1:], atol=1e-12)
    extrapolated = natural(knots[-1]) + (5 - knots[-1]) * natural(knots[-1], 1)
    np.testing.assert_allclose(build_matrix("y ~ ns(x, 3)", new_table={"x": [5]}).values[0], extrapolated[1:])
    with pytest.warns(BayesvetWarning, match="outside the fitted range"):
        build_matrix("y ~ bs(x, 5)", new_table={"x": [5]})


def test_the_order_of_levels_is_kept_and_new_rows_match_by_label():
    table = BASE.assign(g=pd.Categorical(["low", "mid", "high", "low"], ["low", "mid", "high", "unused"]))
    matrix = build_matrix("y ~ g", table, {"g": ["high", "low"]})
    assert (matrix.names, matrix.values.tolist()) == (("g[T.mid]", "g[T.high]"), [[0, 1], [0, 0]])
    assert build_matrix("y ~ g", BASE.astype({"g": "string"})).names == ("g[T.b]", "g[T.c]")
    assert build_matrix("y ~ C(x)", BASE, {"x": ["06"]}).values.tolist() == [[0, 0, 1]]


def test_an_unseen_level_is_an_error():
    with pytest.raises(DataError, match="g is 'z' in row 0. Its fitted levels are 'a', 'b' and 'c'"):
        build_matrix("y ~ g", BASE, {"g": ["z"]})


@pytest.mark.parametrize(
    "name", ["größe", "年龄", "आयु", "\u00b5g", "cafe\u0301", "dose (mg)", "Sepal.Length", "class"]
)
def test_real_column_names(name):
    table = BASE.rename(columns={"x": name})
    for written in (f"`{name}`", f'"{name}"') if " " in name else (name,):
        matrix = build_matrix(f"y ~ {written} + log({written})", table)
        assert matrix.names == (name, f"log({written})")
        np.testing.assert_allclose(matrix.values, np.column_stack([BASE["x"], np.log(BASE["x"])]))


def test_names_and_cells_that_look_like_code_stay_text():
    table = pd.DataFrame({"y": [1, 2], "1 / 0": ["f0[T.1]", "exit()"]})
    assert build_matrix("y ~ .", table).names == ("1 / 0[T.f0[T.1]]",)
    assert build_matrix("y ~ `1 / 0`:x", table.assign(x=[1, 2])).names[1] == "1 / 0[f0[T.1]]:x"


def test_a_users_function_is_called_only_when_passed():
    functions = {"cap": lambda x, at: np.minimum(x, at), "rank": lambda x: x.argsort().argsort()}
    matrix = build_matrix("y ~ cap(x, at=2)", BASE, {"x": [0.5, 9]}, functions)
    assert matrix.values.tolist() == [[0.5], [2]]
    with pytest.raises(FormulaError, match="depends on the other rows"):
        build_matrix("y ~ rank(x)", BASE, {"x": [6]}, functions)
    with pytest.raises(FormulaError, match="cannot call 'cap'"):
        build_matrix("y ~ cap(x, 2)", BASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ w", "no column 'w'"),
        ("x + z", "one ~"),
        ("y ~ x z", "backticks"),
        ("y ~ (x + z", r"Expected '\)'"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ x + 1 | g", "brackets around"),
        ("y ~ x * (1 | g)", "can only be added"),
        ("y ~ (0 | g)", "left of"),
        ("y ~ y", "is the response"),
        ("y ~ print(x)", "cannot call 'print'"),
        ("y ~ I(x - mean(x))", r"write center\(x\)"),
        ("y ~ x.sum()", "cannot call 'x.sum'"),
        ("y ~ np.load('x')", "cannot call 'np.load'"),
        ("y ~ I(x.__class__)", "no column"),
        ("y ~ log(x - 5)", r"log\(x - 5\) is nan in row 0, where x is"),
        ("y ~ I(log(x - 5) > 0)", "is nan in row 0"),
        ("y ~ log(a)", "where a number is needed"),
        ("y ~ I(a == 'P')", "never 'P'"),
        ("y ~ poly(x, 2, 3, 4)", "too many"),
        ("y ~ bs(x, knots=[9])", "knots must"),
        ("y ~ C(b, levels=['r', 's'])", "listed levels"),
    ],
)
def test_a_bad_formula_gets_a_message_naming_the_cause(text, message):
    with pytest.raises(BayesvetError, match=message):
        build_matrix(text)


def test_levels_that_differ_only_in_letter_case_get_a_warning():
    with pytest.warns(BayesvetWarning, match="both 'Male' and 'male'"):
        build_matrix("y ~ g", BASE.assign(g=["Male", "male", "female", "male"]))


def test_text_with_a_value_for_every_row_is_not_taken_for_a_factor():
    table = SIMULATED.assign(x=[f"{value:.3f} kg" for value in SIMULATED["x"]])
    with pytest.raises(DataError, match="different values in 60 rows"):
        build_matrix("y ~ x", table)


@pytest.mark.parametrize(
    "right",
    [
        "x + " * 30_000 + "x",
        "(" * 5000 + "x" + ")" * 5000,
        "I(" + "-" * 5000 + "x)",
        "*".join(f"x{index}" for index in range(40)),
        "(" + "+".join(f"x{index}" for index in range(100)) + ")^8",
        "poly(x, 1e9)",
        "(" + "+".join(f"x{index}" for index in range(2000)) + ")" + "*z" * 20_000,
        "C(x):C(z):C(x + z)",
        "(1 | " + "+".join(f"x{index}" for index in range(200)) + ")",
    ],
    ids=lambda right: right[:12],
)
def test_a_formula_past_a_limit_is_refused_quickly(right):
    start = time.process_time()
    with pytest.raises(LimitError):
        build_matrix(f"y ~ {right}")
    assert time.process_time() - start < 2


LOGICALS = SIMULATED.assign(flag=SIMULATED["x"] > 2)


@pytest.mark.parametrize("logical", ["flag", "I(x > 2)", "I(x > 2 & z > 0)", "exceeds(x)"])
@pytest.mark.parametrize(
    ("right", "expected_names"),
    [
        ("{}", ["{}"]),
        ("z * {}", ["z", "{}", "z:{}"]),
        ("0 + {} + a", ["{}", "a[p]", "a[q]"]),
        ("0 + {}", ["{}[FALSE]", "{}[TRUE]"]),
        ("z:{}", ["z:{}[FALSE]", "z:{}[TRUE]"]),
        ("{0} + z:{0}", ["{}", "z:{}[FALSE]", "z:{}[TRUE]"]),
    ],
)
def test_a_logical_spans_the_same_columns_as_a_factor(logical, right, expected_names):
    formula, functions = f"y ~ {right.format(logical)}", {"exceeds": lambda x: x > 2}
    matrix = build_matrix(formula, LOGICALS, functions=functions)
    assert list(matrix.names) == [name.format(logical) for name in expected_names]
    actual = np.column_stack([np.ones((60, int(matrix.has_intercept))), matrix.values])
    expected = formulaic.model_matrix(right.format("C(flag)"), LOGICALS).to_numpy()
    assert np.linalg.matrix_rank(np.hstack([actual, expected])) == actual.shape[1] == expected.shape[1]
    columns = {"flag": ["flag"], "I(x > 2 & z > 0)": ["x", "z"]}.get(logical, ["x"])
    columns += [name for name in ("z", "a") if name in right]
    new = build_matrix(formula, LOGICALS, LOGICALS.loc[[7], list(set(columns))].to_dict("list"), functions)
    np.testing.assert_array_equal(new.values, matrix.values[[7]])


def test_fits_of_format_1_code_a_logical_as_a_number():
    formula = parse_formula("y ~ z:I(x > 2)")
    rows = replace(build_model_frame(formula, SIMULATED)[0], format_1_coding=True)
    matrix = formula.predictors[MEAN][0].build_design(Evaluator(rows, {}), None)
    assert matrix.names == ("z:I(x > 2)",)
    np.testing.assert_array_equal(matrix.values[:, 0], SIMULATED["z"] * (SIMULATED["x"] > 2))
