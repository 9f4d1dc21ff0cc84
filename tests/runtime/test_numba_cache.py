import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bayesvet as bv

IMPORT_LINE = "from bayesvet.runtime.numba_cache import native\n"


def test_cached_code_is_reused_until_a_function_that_it_calls_changes(tmp_path):
    package = tmp_path / "bayesvet"
    shutil.copytree(Path(bv.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    outer = "from bayesvet.inner import inner\n@native()\ndef outer():\n    return inner()\n"
    (package / "outer.py").write_text(IMPORT_LINE + outer)

    def run_and_count_hits(value):
        (package / "inner.py").write_text(f"{IMPORT_LINE}@native()\ndef inner():\n    return {value}\n")
        script = "from bayesvet.outer import outer; print(outer(), len(outer.stats.cache_hits))"
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(
            [sys.executable, "-B", "-c", script], env=environment, text=True
        ).split()

    assert [run_and_count_hits(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]


def test_a_later_check_imports_neither_numbas_compiler_nor_the_slowest_parts_of_scipy(tmp_path):
    """The misfit scan needs scipy.special and scipy.sparse."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    counts = rng.negative_binomial(4, 4 / (4 + np.exp(1 + x / 2)))
    np.savetxt(tmp_path / "d.csv", np.c_[x, counts], delimiter=",", header="x,y", comments="")
    script = (
        "import sys; from bayesvet.cli.commands import run_command\n"
        "for family in ('normal', 'negative_binomial'):\n"
        "    assert run_command(['check', 'd.csv', 'y ~ x', '--family', family, '--seed', '1']) == 0\n"
        "print([name for name in ('numba.np.arraymath', 'scipy.stats', 'scipy.integrate') if name in sys.modules])"
    )
    _, second_output = (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) for _ in range(2)
    )
    assert second_output.splitlines()[-1] == "[]"


CACHE_SCRIPT = """
import resource, sys
from pathlib import Path
from bayesvet.runtime.numba_cache import native

def add(x):
    return x + 123456789

def call_with_new_dispatcher():
    dispatcher = native()(add)
    assert (dispatcher(1), dispatcher(0.5)) == (123456790, 123456789.5)
    return len(dispatcher.stats.cache_hits)

def swap_files(path):
    first, second = sorted(path.parent.glob("*.nbc"))
    if path == first:
        content = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(content)

def change_constant(path):
    content = path.read_bytes()
    path.write_bytes(content.replace((123456789).to_bytes(4, sys.byteorder), bytes(4)))

assert [call_with_new_dispatcher() for _ in range(2)] == [0, 2]
for pattern, damage in [
    ("*.nbi", lambda path: path.write_bytes(b"")),
    ("*.nbi", lambda path: path.write_bytes(path.read_bytes()[:-20])),
    ("*.nbc", lambda path: path.write_bytes(path.read_bytes()[:500])),
    ("*.nbc", lambda path: path.write_bytes(bytes(500))),
    ("*.nbc", swap_files),
    ("*.1.nbc", change_constant),
]:
    for path in Path("cache").rglob(pattern):
        damage(path)
    assert call_with_new_dispatcher() < 2, pattern
    assert call_with_new_dispatcher() == 2, pattern

for path in Path("cache").rglob("*.nb?"):
    path.unlink()
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
assert call_with_new_dispatcher() == 0
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert [call_with_new_dispatcher() for _ in range(2)] == [0, 2]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_a_damaged_or_unwritable_cache_is_a_miss_and_is_then_repaired(tmp_path):
    (tmp_path / "script.py").write_text(CACHE_SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    process = subprocess.run(
        [sys.executable, "-B", "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    (notice,) = process.stderr.splitlines()
    assert "cannot save its compiled code (File too large)" in notice
