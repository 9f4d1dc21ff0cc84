"""The manual's code runs and prints the documented output; its links resolve; its reference is complete."""

import re
import runpy
from pathlib import Path

import pytest

import bayesvet as bv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = ["eight_schools", "newcomb", "item_response", "joint_measurements"]
FENCED_BLOCK = re.compile(r"^```.*?^```", re.M | re.S)
CODE_AND_OUTPUT = re.compile(r"^```python\n(.*?)^```\n(?:\n*```text\n(.*?)^```)?", re.M | re.S)
NUMBER = re.compile(r"(?<![\w.])[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")


def parse_code_blocks(page):
    """Return (code, expected_output) for each Python block; the output is "" if no text block follows."""
    return CODE_AND_OUTPUT.findall(page.read_text(encoding="utf-8"))


def normalise_output(text):
    """Replace each number in `text` by `#`, and collapse whitespace, which depends on the numbers' widths.

    Numbers are masked because rounding differences between processors give different Markov chains. Effective
    sample sizes and tail probabilities then vary too much for a common tolerance.
    """
    return " ".join(re.sub(r"(?<=\[)\s+|\s+(?=\])", "", NUMBER.sub("#", text)).split())


def matches_output(expected, actual):
    """Return whether `actual` equals `expected` after normalisation. A line `...` matches any output."""
    segments = re.split(r"^ *\.\.\.$", expected, flags=re.M)
    pattern = ".*".join(re.escape(normalise_output(segment)) for segment in segments)
    return re.fullmatch(pattern, normalise_output(actual)) is not None


def run_page(page, capsys):
    """Execute the Python blocks of `page` in one namespace, and assert that each prints its text block."""
    namespace = {"__name__": "__main__"}
    for code, expected in parse_code_blocks(page):
        exec(compile(code, page.name, "exec"), namespace)
        actual = capsys.readouterr().out
        if expected:
            assert matches_output(expected, actual), (
                f"Stale output in {page.name}:\n{expected}\nActual:\n{actual}"
            )


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", FENCED_BLOCK.sub("", page.read_text(encoding="utf-8")), flags=re.M)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{index}" if index else slug for slug in slugs for index in range(slugs.count(slug))}


def find_broken_links(page):
    """Return the relative links of `page` whose file or anchor does not exist."""
    prose = re.sub(r"`[^`\n]*`", "", FENCED_BLOCK.sub("", page.read_text(encoding="utf-8")))
    broken_links = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.fixture
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::bayesvet.BayesvetWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if parse_code_blocks(page)], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, temporary_working_directory, capsys):
    run_page(page, capsys)


@pytest.mark.parametrize(
    ("expected", "is_match"),
    [
        ("[ok] q05 is -1,053.9\n  in [0.2 3e-05].\nDone.", True),
        ("...\nDone.", True),
        ("[ok] q05\n...\nDone.", True),
        ("[fail] q05 is 2 in [1 2].\nDone.", False),
        ("[ok] q95 is 2 in [1 2].\nDone.", False),
        ("[ok] q05 is 2 in [1].\nDone.", False),
        ("[ok] q05 is 2 in [1 2].", False),
        ("Done.\n...\n[ok]", False),
    ],
)
def test_output_comparison_ignores_only_numbers_whitespace_and_omissions(expected, is_match):
    assert matches_output(expected, "[ok] q05 is 2 in [ 1 2 ]. Done.\n") == is_match


def test_stale_output_fails(tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint('current')\n```\n\n```text\nstale\n```\n", encoding="utf-8")
    with pytest.raises(AssertionError, match="Stale output"):
        run_page(page, capsys)


@pytest.mark.filterwarnings("error::bayesvet.BayesvetWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_without_a_warning(name, temporary_working_directory, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert "rhat" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `Fit`\n[a](#the-fit) [b](page.md#absent) [c](absent.md)\n", encoding="utf-8")
    assert find_broken_links(page) == ["page.md#absent", "absent.md"]


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in bv.__all__ if not re.search(rf"`(bv\.)?{name}\b", reference)] == []
    assert [name for name in bv.__all__ if not getattr(bv, name).__doc__] == []
