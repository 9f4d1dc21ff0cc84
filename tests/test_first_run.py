"""A read-only installation works, with or without a cache directory, and a run that compiles says why it is slow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bayesvet as bv

ONE_LOOP = """
import numpy as np
from bayesvet.inference.mcmc.hamiltonian import copy_row
vectors = np.arange(16.0).reshape(2, 8)
copy_row(vectors, 0, vectors, 1)
print((vectors[0] == vectors[1]).all())
"""
WHOLE_FIT = """
import numpy as np, bayesvet as bv
fit = bv.fit(bv.regression("y ~ 1", {"y": np.linspace(4, 6, 50)}), seed=1)
print(abs(fit["Intercept"].mean() - 5) < 0.05 and bv.ppc(fit, "mean").level == "ok" and bv.loo(fit).elpd < 0)
"""
PROGRAMS = [pytest.param(ONE_LOOP, id="loop"), pytest.param(WHOLE_FIT, id="fit", marks=pytest.mark.slow)]


@pytest.fixture
def installation(tmp_path):
    """Return a copy of the package with a file at each cache path, so that even root cannot write there."""
    package = tmp_path / "site" / "bayesvet"
    shutil.copytree(Path(bv.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for marker in package.rglob("__init__.py"):
        (marker.parent / "__pycache__").touch()
    return package.parent


def run_and_get_stderr(program, installation, home):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(installation), "HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert process.stdout.strip() == "True", process.stderr
    return process.stderr.splitlines()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not take the user's directories from HOME")
@pytest.mark.parametrize("program", PROGRAMS)
class TestReadOnlyInstallation:
    def test_it_caches_in_the_user_s_directory_and_only_the_first_run_explains(
        self, program, installation, tmp_path
    ):
        (line,) = run_and_get_stderr(program, installation, tmp_path / "home")
        assert "compiling its sampler" in line
        assert list((tmp_path / "home").rglob("*.nbc"))
        assert not run_and_get_stderr(program, installation, tmp_path / "home")

    def test_it_works_with_no_writable_directory_and_names_the_remedy(self, program, installation, tmp_path):
        (tmp_path / "home").touch()
        (line,) = run_and_get_stderr(program, installation, tmp_path / "home")
        assert "NUMBA_CACHE_DIR" in line
