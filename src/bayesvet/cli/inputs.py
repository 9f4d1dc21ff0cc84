"""Builds the table and the models from the command-line arguments."""

import inspect
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesvet.errors import BayesvetError, BayesvetWarning, DataError, ModelError, OptionError
from bayesvet.formula.families import find_family
from bayesvet.formula.model_formula import parse_formula
from bayesvet.formula.parsing.syntax import list_column_names
from bayesvet.formula.priors import UnmatchedPriorError
from bayesvet.formula.regression import Regression, regression
from bayesvet.models.model import Model
from bayesvet.results.formatting import format_list
from bayesvet.tables.columns import find_column, read_categories, read_column
from bayesvet.tables.layout import TableWarning
from bayesvet.tables.read import read_table
from bayesvet.validation import get_signature

_FUNCTION_PATTERN = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w+))?")
_PRIOR_PATTERN = re.compile(r"(.+?)\s*=\s*([\w.]+\s*\(.*)", re.DOTALL)


def read_data(path: str, options: Mapping[str, Any]) -> pd.DataFrame:
    """Read the table at `path`. A numeric --sheet, such as 2024, is tried as a name and then as an index."""
    sheet = options["sheet"]
    try:
        return read_table(path, **options)
    except OptionError:
        if sheet is None or not sheet.isdecimal():
            raise
    return read_table(path, **{**options, "sheet": int(sheet)})


def build_models(
    table: pd.DataFrame,
    sources: Sequence[str],
    families: Sequence[str],
    priors: Sequence[str],
    link: str | None = None,
) -> tuple[dict[str, Model], list[str]]:
    """Return the named models of `sources` (formulas and Python files), and notes on dropped rows."""
    sources = list(dict.fromkeys(sources))
    files = [source for source in sources if _is_python_file(source)]
    formulas = [source for source in sources if source not in files]
    if not formulas and (families or link or priors):
        raise OptionError("--family, --link and --prior are for formulas; a model function states its own.")
    regressions, notes = _build_regressions(table, formulas, families, link, _parse_priors(priors))
    models: dict[str, Model] = dict(regressions)
    for source in files:
        model = _load_model(source, table)
        models[source if model.name in models else model.name] = model
    return models, notes


def collect_table_notes(caught: Sequence[warnings.WarningMessage]) -> list[str]:
    """Return the messages of the `TableWarning`s in `caught`, and show the warnings of other libraries."""
    for warning in caught:
        if not issubclass(warning.category, BayesvetWarning):
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    table_warnings = [warning.message for warning in caught if isinstance(warning.message, TableWarning)]
    return list(dict.fromkeys(warning.render("command_line") for warning in table_warnings))


def _is_python_file(source: str) -> bool:
    match = _FUNCTION_PATTERN.fullmatch(source)
    return match is not None and ("~" not in source[1:] or Path(match["file"]).is_file())


def _parse_priors(texts: Sequence[str]) -> dict[str, str]:
    priors = {}
    for text in texts:
        if not (match := _PRIOR_PATTERN.fullmatch(text.strip())):
            raise OptionError(f'--prior is {text!r}, but must read NAME=DIST, as in "hours=Normal(0, 2)".')
        if match[1] in priors:
            raise OptionError(f"--prior is given twice for {match[1]!r}; keep one.")
        priors[match[1]] = match[2]
    return priors


def _build_regressions(
    table: pd.DataFrame,
    formulas: Sequence[str],
    families: Sequence[str],
    link: str | None,
    priors: dict[str, str],
) -> tuple[dict[str, Regression], list[str]]:
    families = list(dict.fromkeys(find_family(family).name for family in families or ["normal"]))
    models: dict[str, Regression] = {}
    unmatched: dict[str, list[UnmatchedPriorError]] = {name: [] for name in priors}
    for formula in formulas:
        for family in families:
            name = f"{formula} [{family}]" if len(families) > 1 else formula
            models[family if len(formulas) == 1 else name] = _build_regression(
                formula, table, family, link, priors, unmatched
            )
    for errors in unmatched.values():
        if len(errors) == len(models):
            raise errors[-1]

    names_by_response: dict[str, list[str]] = {}
    for name, model in models.items():
        names_by_response.setdefault(_get_response_column(model), []).append(name)
    notes = []
    for response, names in names_by_response.items():
        is_used = np.array([table.index.isin(models[name].row_labels) for name in names])
        is_shared = is_used.all(axis=0)
        if (is_used == is_shared).all():
            continue
        if not is_shared.any():
            raise DataError("No row has every value that the formulas need; check them one at a time.")
        for name in names:
            model = models[name]
            models[name] = _build_regression(
                model.formula, table[is_shared], model.family, link, priors, unmatched
            )
        subject = f"models of `{response}`" if len(names_by_response) > 1 else "models"
        notes.append(
            f"To compare the {subject}, all use the same {is_shared.sum():,} of {len(table):,} rows: those with no "
            "missing value in any formula's columns."
        )
    return models, notes


def _get_response_column(model: Regression) -> str:
    """Return the first column that the response refers to, such as `y` for `log(y)`."""
    return list_column_names([parse_formula(model.formula, model.spec.dot_columns).response])[0]


def _build_regression(
    formula: str,
    table: pd.DataFrame,
    family: str,
    link: str | None,
    priors: dict[str, str],
    unmatched: dict[str, list[UnmatchedPriorError]],
) -> Regression:
    """Return the regression with those `priors` that match its parameters. Record the others in `unmatched`."""
    remaining_priors = dict(priors)
    while True:
        try:
            return regression(formula, table, family, link=link, priors=remaining_priors)
        except UnmatchedPriorError as error:
            unmatched[error.name].append(error)
            del remaining_priors[error.name]


@contextmanager
def _guard_user_code(path: Path) -> Iterator[None]:
    """Put the directory of `path` on `sys.path`, redirect prints to stderr, and turn exceptions into `ModelError`."""
    sys.path.insert(0, directory := str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BayesvetError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" in line {frames[-1].lineno}" if frames else ""
        raise ModelError(f"{path} failed{location}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(directory)


def _load_model(source: str, table: pd.DataFrame) -> Model:
    match = _FUNCTION_PATTERN.fullmatch(source)
    assert match is not None
    path = Path(match["file"]).expanduser()
    if not path.is_file():
        raise DataError(f"There is no file {match['file']!r}. Check the path.")
    with _guard_user_code(path):
        function = _find_model_function(runpy.run_path(str(path)), path, match["name"])
        model = function(**_build_arguments(function, table))
    if not isinstance(model, Model):
        raise ModelError(f"{source} returns no model; decorate the function with @bv.model.")
    return model


def _find_model_function(namespace: dict[str, Any], path: Path, name: str | None) -> Callable[..., Any]:
    functions = {
        key: value
        for key, value in namespace.items()
        if inspect.isfunction(value) and value.__module__ == namespace["__name__"]
    }
    if name is not None and callable(namespace.get(name)):
        return namespace[name]
    decorated = [function for function in functions.values() if "model_function" in vars(function)]
    if name is None and len(decorated) == 1:
        return decorated[0]
    problem = f"has no function {name!r}" if name else f"has {len(decorated)} model functions"
    choices = f"; it defines {format_list(functions, 'quoted', max_count=12)}" if functions else ""
    raise OptionError(f"{path} {problem}{choices}. Name one that has @bv.model, as in {path}:NAME.")


def _build_arguments(function: Callable[..., Any], table: pd.DataFrame) -> dict[str, Any]:
    """Return a column of `table` for each parameter of `function`, with text as the codes 0, 1, ... of its levels."""
    arguments: dict[str, Any] = {}
    for name, parameter in get_signature(function).parameters.items():
        if name in ("data", "table") and name not in table.columns:
            arguments[name] = table
        elif name in table.columns or parameter.default is parameter.empty:
            column = find_column(table, name)
            values = read_column(column)
            if (
                isinstance(values, np.ndarray)
                and column.dtype.kind != "f"
                and np.any(np.abs(values) >= 2**53)
            ):
                values = read_categories(column)  # As floats, these identifiers would merge.
            if not isinstance(values, np.ndarray):
                values = np.where(values.codes < 0, np.nan, values.codes)
            is_integer = bool(np.all((values == np.round(values)) & (np.abs(values) < 2**53)))
            arguments[name] = values.astype(np.int64) if is_integer else values
    return arguments
