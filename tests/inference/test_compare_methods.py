import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "compare_methods.py"


def test_example_compares_every_method_and_saves_its_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--quick", "--out", str(tmp_path)])
    with plt.rc_context():
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    plt.close("all")
    correlated, funnel, *_ = capsys.readouterr().out.split("\n\n")
    rows = [line.split() for line in correlated.splitlines()[2:]]
    assert {row[1] for row in rows} == {"nuts", "hmc", "rmhmc", "gibbs", "metropolis"}
    assert [float(row[5]) for row in rows] == pytest.approx([30 / 28] * 10, rel=0.15)
    has_failed = {line.split()[0]: "fails" in line for line in funnel.splitlines()[2:]}
    assert has_failed["hmc"] and has_failed["advi"]
    assert {path.stem for path in tmp_path.iterdir()} == {"efficiency", "funnel", "paths", "variances"}
