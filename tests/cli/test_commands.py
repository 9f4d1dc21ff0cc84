import html
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesvet as bv
from bayesvet.cli import commands
from bayesvet.cli.inputs import _build_arguments
from bayesvet.formula.families import FAMILIES
from bayesvet.inference.methods import METHODS

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
FOREIGN_DIRECTORY = Path(__file__).parents[1] / "data" / "foreign"
DATA, FORMULA = EXAMPLES_DIRECTORY / "questions.csv", "questions ~ week + format"
FAMILY_OPTIONS = ("--family", "poisson", "--family", "negative_binomial")
CHAIN_PATHS = sorted(FOREIGN_DIRECTORY.glob("cmdstan_?.csv"))
MODEL_FILE = """
import bayesvet as bv

print("loading")

@bv.model
def by_format(questions, format, scale=2):
    rate = bv.param("rate", bv.Normal(0, scale), shape=format.max() + 1)
    bv.observe("questions", bv.Poisson(log_mean=rate[format]), questions)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (commands.run_command([*map(str, arguments)]), *capsys.readouterr())


@pytest.fixture
def run_json(run):
    def run_and_parse(*arguments):
        status, out, err = run(*arguments, "--json", "--seed", 1)
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run_and_parse


@pytest.fixture
def table():
    return pd.read_csv(DATA)


def get_levels(model):
    return {finding["check"]: finding["level"] for finding in model["findings"]}


def test_the_example_file_is_what_its_script_makes(table):
    simulate = runpy.run_path(str(EXAMPLES_DIRECTORY / "make_questions.py"))["simulate_questions"]
    pd.testing.assert_frame_equal(simulate(), table)


def test_quine_fails_the_poisson_on_variance_and_picks_the_negative_binomial(run_json, reference_directory):
    report = run_json(
        "check", reference_directory / "quine.csv", "Days ~ Eth + Sex + Age + Lrn", *FAMILY_OPTIONS
    )
    assert get_levels(report["models"]["poisson"])["ppc.variance"] == "fail"
    assert get_levels(report["models"]["negative_binomial"])["ppc.variance"] == "ok"
    assert report["comparison"]["winner"] == "negative_binomial"


@pytest.mark.parametrize(("family", "status"), [("poisson", 1), ("negative_binomial", 0)])
def test_strict_exits_with_1_only_after_a_failure(run, family, status):
    assert (
        run("check", DATA, f"{FORMULA} + (1 | student)", "--family", family, "--strict", "--seed", 1)[0]
        == status
    )


def test_the_recorded_command_repeats_a_run_without_a_seed(run):
    first = json.loads(run("check", DATA, FORMULA, "--family", "poisson", "--json")[1])
    assert json.loads(run(*shlex.split(first["command"])[1:])[1]) == first


def test_saved_fits_audit_as_they_were_checked(run_json, tmp_path):
    checked = run_json(
        "check", DATA, FORMULA, *FAMILY_OPTIONS, "--draws", 250, "--save", "fits", "--report", "r.html"
    )
    audited = run_json("audit", "fits/poisson.nc", "fits/negative_binomial.nc", "--data", DATA)
    assert "--save fits" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert audited["comparison"]["winner"] == checked["comparison"]["winner"] == "negative_binomial"
    for name, model in checked["models"].items():
        assert model["draws"] == 250
        assert audited["models"][name]["summary"] == model["summary"]
        assert get_levels(audited["models"][name]) == get_levels(model)


def test_a_prior_reaches_the_models_that_have_its_parameter(run_json):
    priors = ("--prior", "shape=Gamma(shape=90000, rate=30000)", "--prior", "week = Normal(0, 0.0001)")
    models = run_json("check", DATA, FORMULA, *FAMILY_OPTIONS, *priors)["models"]
    assert models["negative_binomial"]["summary"]["shape"]["mean"] == pytest.approx(3, abs=0.01)
    assert all(abs(model["summary"]["week"]["mean"]) < 1e-4 for model in models.values())


def test_formulas_with_other_missing_rows_are_compared_on_the_shared_ones(run_json, table):
    table.assign(week=table["week"].mask(table.index < 7)).to_csv("gaps.csv", index=False)
    report = run_json("check", "gaps.csv", FORMULA, "questions ~ format", "--family", "poisson")
    assert list(report["models"]) == [FORMULA, "questions ~ format"]
    assert len(report["comparison"]["table"]) == 2
    assert "393 of 400 rows" in report["notes"][0]


def test_the_reading_options_give_the_same_result_as_a_clean_file(run_json, table):
    table = table.assign(größe=table["week"] / 4)
    table.to_csv("clean.csv", index=False)
    Path("german.txt").write_bytes(
        ("a;b\n" + table.to_csv(index=False, sep=";", decimal=",")).encode("cp1252")
    )
    with pd.ExcelWriter("book.xlsx") as book:
        table[:9].to_excel(book, sheet_name="1", index=False)
        table.to_excel(book, sheet_name="0", index=False)
        table.to_excel(book, sheet_name="copy", index=False)
    german = ("german.txt", "--encoding", "cp1252", "--delimiter", ";", "--decimal", ",", "--header", 2)
    sources = [("clean.csv",), german, ("book.xlsx", "--sheet", "0"), ("book.xlsx", "--sheet", "2")]
    first, *others = (
        run_json("check", *source, "questions ~ größe", "--method", "laplace")["models"] for source in sources
    )
    assert first["normal"]["method"] == "laplace"
    assert all(other == first for other in others)


def test_missing_codes_and_summary_rows_are_left_out_with_notes(run_json, table):
    table = table[["format", "questions", "week"]]
    coded = table.assign(week=[-99.0, 999, *table["week"][2:]])
    coded.loc[len(table)] = ["Total", table["questions"].sum(), None]
    coded.to_csv("coded.csv", index=False)
    table[2:].to_csv("clean.csv", index=False)
    report = run_json(
        "check", "coded.csv", FORMULA, "--method", "laplace", "--missing", -99, "--missing", 999
    )
    expected = run_json("check", "clean.csv", FORMULA, "--method", "laplace")
    assert report["models"]["normal"]["summary"] == expected["models"]["normal"]["summary"]
    notes = " ".join(report["notes"])
    assert "Line 402 of coded.csv is a summary row" in notes
    assert notes.count("Dropped 2 of 400 rows") == 1


def test_a_model_function_receives_large_identifiers_as_codes():
    table = pd.DataFrame({"student": [2**60 + 1, 2**60, 2**60 + 1]})
    assert _build_arguments(lambda student: None, table)["student"].tolist() == [1, 0, 1]


def test_a_model_function_takes_its_arguments_from_the_table(run_json, table):
    Path("models.py").write_text(MODEL_FILE)
    report = run_json("check", DATA, "models.py", "questions ~ 1", "--family", "poisson")
    expected = bv.fit(
        runpy.run_path("models.py")["by_format"](table["questions"], (table["format"] == "seminar") * 1),
        seed=1,
    )
    assert report["models"]["by_format"]["summary"]["rate[1]"]["mean"] == pytest.approx(
        expected["rate"][..., 1].mean()
    )
    assert report["comparison"]["winner"] == "by_format"


def test_audit_joins_chains_and_takes_other_names_and_a_table(run_json):
    expected = run_json("audit", *CHAIN_PATHS, "--observed", FOREIGN_DIRECTORY / "schools.json")["models"][
        "schools"
    ]
    assert expected["chains"] == 4
    assert (get_levels(expected)["divergences"], get_levels(expected)["ppc.variance"]) == ("fail", "ok")
    for path in CHAIN_PATHS:
        Path(path.name).write_text(path.read_text().replace("log_lik", "ll").replace("y_rep", "new"))
    pd.DataFrame({"effect": json.loads((FOREIGN_DIRECTORY / "schools.json").read_text())["y"]}).to_csv(
        "y.csv"
    )
    names = ("--log-likelihood", "ll", "--replicates", "new", "--observed", "y.csv", "--column", "effect")
    other = run_json("audit", *(path.name for path in CHAIN_PATHS), *names)["models"]["schools"]
    assert (other["loo"], get_levels(other)) == (expected["loo"], get_levels(expected))


def test_audit_keeps_other_stan_models_and_other_samplers_apart(run_json):
    Path("rival.csv").write_text(CHAIN_PATHS[0].read_text().replace("schools_model", "rival_model"))
    report = run_json("audit", *CHAIN_PATHS, "rival.csv", FOREIGN_DIRECTORY / "pymc.nc")
    assert list(report["models"]) == ["schools", "rival", "pymc"]
    assert get_levels(report["models"]["schools"])["ppc"] == "skipped"
    assert "--observed" in report["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("check", "absent.csv", FORMULA), "no file"),
        (("check", DATA), "FORMULA"),
        (("check", DATA, "questions ~ weak"), "Did you mean 'week'"),
        (("check", DATA, "questions ~ `\x1b[2J`"), "no column"),
        (("check", DATA, FORMULA, "--family", "posion"), "no family"),
        (("check", DATA, FORMULA, "--famly", "poisson"), "--family"),
        (("check", DATA, FORMULA, "--seed", "-1"), "--seed"),
        (("check", DATA, FORMULA, "--encoding", "klingon"), "klingon"),
        (("check", DATA, FORMULA, "--prior", "week"), "NAME=DIST"),
        (("check", DATA, FORMULA, *FAMILY_OPTIONS, "--prior", "weak=Normal(0, 1)"), "matches no parameter"),
        (("check", DATA, FORMULA, "--report", "absent/r.html"), "cannot write"),
        (("check", DATA, FORMULA, "--report", "r.pdf"), ".html"),
        (("check", "table.html", FORMULA, "--report", "./table.html"), "overwrite"),
        (("check", "normal.nc", FORMULA, "--save", "."), "overwrite"),
        (("check", DATA, FORMULA, "--save", "table.html"), "cannot create"),
        (("check", DATA, "absent.py:f"), "no file"),
        (("check", DATA, "broken.py:f"), "line 2: ZeroDivisionError"),
        (("check", DATA, "models.py:other"), "'by_format'"),
        (("check", DATA, "models.py", "--family", "poisson"), "for formulas"),
        (("audit", "normal.nc"), "cannot be read"),
        (("audit", DATA), "not a fit"),
        (("audit", *CHAIN_PATHS, "--replicates", "absent"), "absent"),
        (
            ("audit", *CHAIN_PATHS, "--observed", FOREIGN_DIRECTORY / "schools.json", "--column", "z"),
            "has no 'z'",
        ),
    ],
)
def test_bad_input_gets_one_message_before_any_fit(run, monkeypatch, arguments, expected):
    monkeypatch.setattr("bayesvet.workflow.fitting.fit", lambda *_, **__: pytest.fail("a fit was started"))
    for name in ("table.html", "normal.nc"):
        Path(name).write_bytes(DATA.read_bytes())
    Path("broken.py").write_text("x = 0\n1 / x\n")
    Path("models.py").write_text(MODEL_FILE.replace('print("loading")', ""))
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert expected in err
    assert "\x1b" not in err
    assert Path("table.html").read_bytes() == Path("normal.nc").read_bytes() == DATA.read_bytes()


def test_the_help_has_examples_and_every_family_and_method(run):
    status, out, _ = run("check", "--help")
    assert status == 0
    assert all(word in out for word in ["Examples:", *FAMILIES, *METHODS])
    assert run("--version")[:2] == (0, f"bayesvet {bv.__version__}\n")


def test_an_ascii_terminal_gets_the_report_and_no_plotting_library_is_loaded(tmp_path, table):
    table.rename(columns={"week": "周"}).to_csv(tmp_path / "data.csv", index=False)
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "bayesvet",
        "check",
        "data.csv",
        "questions ~ 周",
        *FAMILY_OPTIONS,
    ]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
    text = process.stdout.decode("ascii")
    assert "\\u5468" in text
    assert "R\\xb2" in text or "R^2" in text or "R2" in text
    assert "\x1b" not in text
    imported = {line.split("|")[-1].strip() for line in process.stderr.decode().splitlines()}
    assert "numpy" in imported
    assert not imported & {"matplotlib", "jinja2", "xarray", "scipy.stats"}


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_ends_the_command_without_a_traceback(tmp_path):
    (tmp_path / "models.py").write_text(MODEL_FILE)
    command = [sys.executable, "-m", "bayesvet", "check", DATA, "models.py", "--draws", "1000000"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert process.stderr.readline() == "loading\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].strip() == "Interrupted."
    assert process.returncode == 130


def test_strict_fails_where_nothing_could_be_judged(run):
    assert run("check", DATA, FORMULA, "--chains", 1, "--draws", 1, "--seed", 1, "--strict")[0] == 1


# A call, or a keyword argument of which the command has an option.
PYTHON_SYNTAX = re.compile(
    r"\bbv\.\w+|\b(?:family|link|method|draws|chains|seed|priors?|alternatives|model|"
    r"observed|replicates|log_likelihood|sheet|encoding|delimiter|decimal|header|missing)=|\bread_table\b"
)
FAILING_INPUTS = {
    "overdispersion": ("check", DATA, FORMULA, "--family", "poisson", "--draws", 200),
    "counts as normal": ("check", DATA, FORMULA, "--draws", 200),
    "short chains": ("check", DATA, FORMULA, "--chains", 2, "--draws", 20),
    "one draw": ("check", DATA, FORMULA, "--chains", 1, "--draws", 1),
    "prior conflict": ("check", DATA, FORMULA, "--prior", "week=Normal(3, 0.1)", "--draws", 200),
    "poor approximation": (
        "check",
        "small.csv",
        "y ~ x + (1 | group)",
        "--method",
        "laplace",
        "--draws",
        200,
    ),
    "separation": ("check", "small.csv", "passed ~ x", "--family", "bernoulli", "--draws", 100),
    "marker as a level": ("check", "marker.parquet", "y ~ group", "--draws", 100),
    "text response": ("check", DATA, "format ~ week"),
    "counts as binary": ("check", DATA, FORMULA, "--family", "bernoulli"),
    "trials of a normal": ("check", DATA, "questions | trials(week) ~ 1"),
    "incomplete prior": ("check", DATA, FORMULA, "--prior", "week=Normal(0)"),
    "encoding": ("check", "latin.csv", "y ~ x"),
    "unknown encoding": ("check", DATA, FORMULA, "--encoding", "klingon"),
    "delimiter": ("check", "quote.csv", "y ~ x"),
    "long delimiter": ("check", DATA, FORMULA, "--delimiter", "ab"),
    "no header": ("check", "numbers.csv", "y ~ x"),
    "header past the end": ("check", DATA, FORMULA, "--header", 999),
    "decimal mark": ("check", "marks.csv", "y ~ x"),
    "two sheets": ("check", "book.xlsx", "y ~ x"),
    "no observed data": ("audit", *CHAIN_PATHS),
    "no model": ("audit", *CHAIN_PATHS, "--observed", FOREIGN_DIRECTORY / "schools.json"),
    "wrong observed data": ("audit", *CHAIN_PATHS, "--observed", "small.csv", "--column", "y"),
    "draws alone": ("audit", "draws.nc", FOREIGN_DIRECTORY / "pymc.nc"),
}


@pytest.fixture
def failing_files(run):
    x = np.linspace(-1, 1, 12)
    small = pd.DataFrame({"x": x, "y": np.sin(9 * x), "passed": 1 * (x > 0), "group": ["a", "b", "c"] * 4})
    small.to_csv("small.csv", index=False)
    small.replace("c", "NA").to_parquet("marker.parquet")
    with pd.ExcelWriter("book.xlsx") as book:
        small.to_excel(book, sheet_name="first")
        small.to_excel(book, sheet_name="second")
    Path("latin.csv").write_bytes("x,y,größe\n1,2,3\n".encode("cp1252"))
    Path("quote.csv").write_text('x,y\n1,"2\n3,4\n')
    Path("numbers.csv").write_text("1,2\n3,4\n5,7\n")
    Path("marks.csv").write_text("x;y\n1;1.200\n2;950\n3;2.500\n")
    bv.Fit({"a": np.random.default_rng(0).normal(size=(4, 50)).cumsum(axis=1)}).save("draws.nc")


@pytest.mark.parametrize("case", FAILING_INPUTS)
def test_advice_names_only_existing_options_and_no_python_call(run, failing_files, case):
    arguments = FAILING_INPUTS[case]
    status, out, err = run(*arguments, "--seed", 1, "--report", "report.json")
    text = " ".join((out + err).split())
    if status == 0:
        report = json.loads(Path("report.json").read_bytes())
        findings = [
            finding
            for part in (*report["models"].values(), report["comparison"])
            for finding in part["findings"]
        ]
        assert any(finding["level"] != "ok" for finding in findings)
        text += " ".join(f"{finding['message']} {finding['advice']}" for finding in findings)
    # A sentence that says "Python" refers to a feature that the command lacks.
    sentences = [sentence for sentence in text.split(". ") if "Python" not in sentence]
    assert list(filter(PYTHON_SYNTAX.search, sentences)) == []
    options = {
        name
        for command in commands.bayesvet.commands.values()
        for option in command.params
        for name in option.opts
    }
    assert set(re.findall(r"--[a-z][a-z-]*", text)) <= options


def test_the_terminal_the_page_and_the_json_give_the_same_command_line_advice(run, run_json):
    arguments = FAILING_INPUTS["short chains"]
    findings = run_json(*arguments, "--report", "report.html")["models"]["normal"]["findings"]
    (advice,) = (finding["advice"] for finding in findings if finding["check"] == "ess")
    assert "--draws" in advice
    assert advice in " ".join(run(*arguments, "--seed", 1)[1].split())
    page = html.unescape(re.sub("</?code>", "`", Path("report.html").read_text(encoding="utf-8")))
    assert advice in page
    assert not PYTHON_SYNTAX.search(" ".join(re.findall("Next:.*", page)))


def test_effects_level_and_link_reach_the_report(run, run_json):
    arguments = "check", DATA, FORMULA, "--family", "poisson", "--draws", 100
    report = run_json(*arguments, "--effect", "week", "--level", 0.9, "--link", "sqrt")
    model = report["models"]["poisson"]
    assert (report["level"], model["link"], [row["variable"] for row in model["effects"]]) == (
        0.9,
        "sqrt",
        ["week"],
    )
    for option, value, expected in [
        ("--effect", "day", "'week'"),
        ("--level", 95, "0.95"),
        ("--link", "logit", "sqrt"),
    ]:
        status, _, err = run(*arguments, option, value)
        assert status == 2 and expected in err
