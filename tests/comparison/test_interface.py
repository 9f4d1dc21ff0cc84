import inspect
import subprocess
import sys

import pytest

import bayesvet as bv

FUNCTIONS = ["loo", "waic", "kfold", "leave_future_out", "compare", "evidence", "bayes_factor", "temperature"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures_of_a_function_and_of_its_result_can_be_inspected(name):
    result_type = inspect.signature(getattr(bv, name)).return_annotation
    assert inspect.signature(result_type).parameters
    for method_name, method in inspect.getmembers(result_type, inspect.isfunction):
        assert method_name.startswith("_") or "self" in inspect.signature(method).parameters


def test_loo_imports_neither_pandas_nor_matplotlib():
    code = "import sys, bayesvet; bayesvet.loo; assert not {'pandas', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
