"""Control characters in users' text reach no output. The data is simulated."""

import re
import unicodedata
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.plots.svg import to_svg
from bayesvet.results.escaping import escape_control_characters
from bayesvet.runtime.progress import Progress

TEXT = "\x1b]0;t\x07\x9b\u202e\r\x7f\uffff"
ESCAPED = r"\x1b]0;t\x07\x9b\u202e\r\x7f\uffff"
BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def find_control_characters(text):
    return {
        character
        for character in set(text) - {"\n"}
        if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        or unicodedata.bidirectional(character) in BIDI_CONTROLS
        or character in "\ufffe\uffff"
    }


@pytest.fixture(scope="module")
def report():
    rng = np.random.default_rng(0)
    table = {f"y{TEXT}": rng.normal(size=24), f"g{TEXT}": [f"{level}{TEXT}" for level in "abc"] * 8}
    fit = bv.fit(bv.regression(f"`y{TEXT}` ~ `g{TEXT}`", table), seed=1)
    return bv.vet({f"first{TEXT}": fit, f"second{TEXT}": fit}, seed=1)


def test_every_control_character_is_escaped_and_other_text_is_unchanged():
    escaped = escape_control_characters("".join(map(chr, range(0x10000))))
    assert not find_control_characters(escaped)
    assert escape_control_characters(escaped) == escaped
    text = "班级 naïve می\u200cخواهم 👩\u200d🔬 a\\b\n"
    assert escape_control_characters(text) == text


def test_results_print_no_control_characters(report):
    fit = report.models[f"first{TEXT}"].fit
    for result in (
        report,
        report.comparison,
        bv.summary(fit),
        bv.sensitivity(fit),
        bv.ppc(fit, "mean", seed=1),
    ):
        for output in (str(result), result._repr_html_()):
            assert not find_control_characters(output)
    assert not find_control_characters(report.to_json() + "".join(map(str, report.findings)))
    lines = str(bv.summary(fit)).splitlines()
    assert ESCAPED in lines[2] and len(set(map(len, lines))) == 1


def test_a_plot_of_such_text_is_well_formed_svg(report):
    svg = to_svg(lambda ax: report.comparison.plot(ax=ax))
    assert not find_control_characters(svg)
    assert "first ]0;t" in "".join(ElementTree.fromstring(svg).itertext())


@pytest.mark.slow
def test_the_page_has_no_control_characters_and_well_formed_plots(report):
    page = report.to_html()
    assert not find_control_characters(page)
    assert len([ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.DOTALL)]) > 3


def test_errors_warnings_findings_and_progress_are_escaped(capsys):
    with pytest.raises(bv.BayesvetError, match=re.escape(ESCAPED)):
        bv.regression(f"y ~ `{TEXT}`", {"y": [1.0, 2.0]})
    assert ESCAPED in warnings.formatwarning(bv.BayesvetWarning(TEXT), bv.BayesvetWarning, "script.py", 1)
    assert str(bv.Finding("rhat", "fail", None, f"{TEXT}\n[ok]")) == f"[fail] {ESCAPED}\\n[ok]"
    with Progress(True) as progress:
        progress.update("\x1b]0;t\x07", 1, 2)
    assert r"\x1b]0;t\x07" in capsys.readouterr().err
