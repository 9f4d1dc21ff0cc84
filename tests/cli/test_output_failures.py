"""Output that cannot be written gives one error and exit status 2, and leaves an earlier file intact."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import bayesvet as bv
from bayesvet.runtime.atomic_write import open_atomic_path

resource = pytest.importorskip("resource")

CHAINS = sorted(map(str, (Path(__file__).parents[1] / "data" / "foreign").glob("cmdstan_?.csv")))


def run_command(arguments, directory, stdout, max_file_size=None, setup=""):
    if max_file_size is not None:
        setup = (
            f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_size}, {max_file_size}))"
        )
    script = f"{setup}\nfrom bayesvet.cli import main\nmain()"
    command = [sys.executable, "-B", "-u", "-c", script, *arguments]
    return subprocess.run(command, cwd=directory, stdout=stdout, stderr=subprocess.PIPE, text=True)


def assert_single_error(process, expected):
    errors = [
        line for line in process.stderr.splitlines() if not line.startswith(("bayesvet ", "Report written"))
    ]
    assert process.returncode == 2 and len(errors) == 1 and expected in errors[0], process.stderr


def test_a_closed_pipe_is_an_error_and_the_report_is_still_written(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = run_command(["audit", *CHAINS, "--report", "report.json"], tmp_path, write_end)
    os.close(write_end)
    assert_single_error(process, "standard output: Broken pipe")
    assert (tmp_path / "report.json").read_text().endswith("}")


def test_partly_written_standard_output_is_an_error(tmp_path):
    with (tmp_path / "help.txt").open("w") as file:
        assert_single_error(run_command(["--help"], tmp_path, file, max_file_size=100), "File too large")


def test_a_report_past_the_file_size_limit_leaves_the_earlier_one(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    process = run_command(["audit", *CHAINS, "--report", "report.json"], tmp_path, subprocess.PIPE, 100)
    assert_single_error(process, "the report cannot be saved: File too large")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(("exception", "status"), [("EOFError", 2), ("KeyboardInterrupt", 130)])
def test_only_ctrl_c_is_reported_as_an_interruption(tmp_path, exception, status):
    setup = f"from bayesvet.cli import commands\ndef fail(*_): raise {exception}\ncommands.validate_report_path = fail"
    process = run_command(["audit", "fit.nc"], tmp_path, subprocess.PIPE, setup=setup)
    assert (process.returncode, "Interrupted." in process.stderr) == (status, status == 130)


def test_replacing_a_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "report.html"
    path.touch(0o600)
    with open_atomic_path(path, "the report") as temporary_path:
        temporary_path.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


@pytest.mark.parametrize("name", ["fifo", "a\0b", "x" * 300, "absent/report.html", "fifo/report.html", "."])
def test_a_path_that_cannot_hold_a_file_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with (
        pytest.raises(bv.DataError, match="Cannot write"),
        open_atomic_path(tmp_path / name, "the report") as temporary_path,
    ):
        temporary_path.write_text("new")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
