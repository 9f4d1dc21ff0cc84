import html
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import bayesvet as bv
from bayesvet.report import panels
from bayesvet.report.provenance import format_python_call

SCRIPT = "<script>alert(1)</script>"
MAX_PAGE_BYTES = 3_000_000


@pytest.fixture(scope="module")
def page(report):
    return report.to_html()


@pytest.fixture
def browse(tmp_path):
    """Yield a function that opens a page from a local server, and returns its DOM, console messages and requests."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on the PATH")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def open_page(text):
        requests.clear()
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
        flags += " disable-component-update dump-dom enable-logging=stderr"
        if os.name == "posix" and os.geteuid() == 0:
            flags += " no-sandbox"
        command = [
            chromium,
            *(f"--{flag}" for flag in flags.split()),
            f"--user-data-dir={tempfile.mkdtemp(dir=tmp_path)}",  # a used one may hold the last page in its cache
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"http://127.0.0.1:{server.server_port}/page.html",
        ]
        process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
        return (
            process.stdout,
            [line for line in process.stderr.splitlines() if ":CONSOLE" in line],
            list(requests),
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield open_page
        server.shutdown()


def test_chromium_shows_names_as_text_with_no_errors_or_requests(browse, questions):
    table = questions.rename(columns={"week": SCRIPT, "format": "形式", "questions": "$n_q$"})
    fit = bv.fit(bv.regression(f"`$n_q$` ~ `{SCRIPT}` + 形式", table, "poisson"), seed=1)
    report = bv.vet({SCRIPT: fit, "</style>": fit})
    text = report.to_html()
    dom, console, requests = browse(text)
    assert (console, requests) == ([], ["/page.html"])
    assert "<script" not in dom + report._repr_html_()
    assert re.search(f'<th scope="row">`?{re.escape(html.escape(SCRIPT))}', dom)
    assert re.search("<text[^>]*>形式", dom)

    # Positive controls: a blocked request is logged, and an unblocked one is recorded.
    assert browse(text.replace("</header>", '</header><img src="other.png">'))[1]
    assert "/other.png" in browse('<img src="other.png">')[2]


def test_the_page_holds_every_finding_the_priors_and_its_provenance(report, page):
    text = " ".join(html.unescape(re.sub("<[^>]+>", "", page)).split())
    for model in report.models.values():
        for finding in model.findings:
            assert finding.message.replace("`", "") in text
    assert "Intercept ~ Normal(" in text
    assert f"Seed 1 · bayesvet {bv.__version__}" in text
    assert page.count("<svg") == page.count('class="caption"') >= 12
    assert not re.search(r'(href|src)="(?!#|data:)|url\((?!#)', page)


def test_the_printed_call_reproduces_the_report(report, page, questions):
    call = html.unescape(re.findall("<pre>(.*?)</pre>", page, re.DOTALL)[-1])
    namespace = {"bv": bv, "table": questions.drop(columns="student")}
    exec(call, namespace)
    assert namespace["report"].to_dict() == report.to_dict()


@bv.model
def poisson_rate(y):
    bv.observe("y", bv.Poisson(log_mean=bv.param("Intercept", bv.Normal(0, 2))), y)


@pytest.mark.parametrize("is_formula", [False, True])
def test_the_printed_call_applies_exactly_the_changes_made_to_the_model(is_formula):
    y = np.array([0, 3, 1, 2, 4, 1, 2, 2])
    model = bv.regression("y ~ 1", {"y": y}, "poisson") if is_formula else poisson_rate(y)
    weights, values, priors = {"y": np.arange(1, 9)}, {"y": y[::-1] + 1}, {"Intercept": bv.Normal(1, 0.1)}
    models = {
        "unchanged": model,
        "weighted": model.with_weights(weights),
        "all": model.with_weights(weights).with_values(values).with_priors(priors),
    }
    fits = {name: bv.fit(model, seed=1, chains=2, draws=500) for name, model in models.items()}
    namespace = {"bv": bv, "table": {"y": y}, "y": y, "poisson_rate": poisson_rate}
    namespace |= {
        "weights": {"weighted": weights, "all": weights},
        "values": {"all": values},
        "priors": {"all": priors},
    }
    exec(format_python_call(bv.vet(fits)), namespace)
    for name, fit in fits.items():
        np.testing.assert_array_equal(namespace["fits"][name]["Intercept"], fit["Intercept"])


def test_plots_are_omitted_past_the_size_limit(report, monkeypatch):
    monkeypatch.setattr(panels, "MAX_SVG_BYTES", 1)
    text = report.to_html()
    assert text.count("<svg") == 1
    assert "left out to keep the file small" in text


def test_the_suffix_selects_the_format_and_a_failure_leaves_the_earlier_file(report, tmp_path, monkeypatch):
    path = tmp_path / "report.json"
    report.save(path)
    with pytest.raises(bv.OptionError, match="must end in"):
        report.save(tmp_path / "data.csv")
    with pytest.raises(bv.DataError, match="Cannot write"):
        report.save(tmp_path / "absent" / "report.json")

    def write_and_interrupt(target, text, **_):
        target.write_bytes(text[:10].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        report.save(path)
    assert json.loads(path.read_bytes()) == report.to_dict()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "groups"), [(100_000, 0), (15_000, 5_000)])
def test_a_large_model_stays_under_the_size_limit(rows, groups):
    rng = np.random.default_rng(1)
    x, group = rng.normal(size=rows), np.arange(rows) % max(groups, 1)
    y = x + 0.2 * x**2 + rng.normal(size=groups + 1)[group] + rng.standard_t(6, rows)
    model = bv.regression("y ~ x" + (" + (1 | group)" if groups else ""), {"y": y, "x": x, "group": group})
    report = bv.vet(bv.fit(model, seed=1))
    text = report.to_html()
    print(f"\n{rows:,} rows and {groups:,} groups: {len(text.encode()):,} bytes")
    assert len(text.encode()) < MAX_PAGE_BYTES
    assert "left out to keep" not in text
    assert len(repr(report).splitlines()) < 70
