"""`inspect.signature` and `help` work on the public interface, although some imports serve only type checking."""

import importlib
import inspect
import pkgutil
import pydoc

import pytest

import bayesvet as bv
from bayesvet.results.result import CheckResult

for module in pkgutil.walk_packages(bv.__path__, "bayesvet."):  # defines every subclass of `CheckResult`
    if module.name != "bayesvet.__main__":
        importlib.import_module(module.name)


def find_subclasses(base):
    return {descendant for child in base.__subclasses__() for descendant in (child, *find_subclasses(child))}


PUBLIC_OBJECTS = {getattr(bv, name) for name in bv.__all__} | find_subclasses(CheckResult)


@pytest.mark.parametrize("public", sorted(PUBLIC_OBJECTS, key=repr), ids=lambda public: public.__name__)
def test_signatures_and_help_are_available(public):
    members = inspect.getmembers(public, inspect.isroutine) if inspect.isclass(public) else []
    for function in [public, *(member for name, member in members if not name.startswith("_"))]:
        if inspect.isfunction(function) or inspect.ismethod(function):
            inspect.signature(
                function
            )  # evaluates the annotations, and raises NameError for an undefined name
    if inspect.isclass(public) and inspect.isfunction(public.__init__):
        inspect.signature(public)
    assert public.__name__ in pydoc.render_doc(public, renderer=pydoc.plaintext)
