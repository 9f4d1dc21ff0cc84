"""Loads the fits and the observed data that `bayesvet audit` is given."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bayesvet.cli.inputs import read_data
from bayesvet.errors import DataError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.fits.io.load import load
from bayesvet.results.formatting import format_list
from bayesvet.tables.columns import find_column, read_numbers


def load_fits(paths: Sequence[str], **options: Any) -> dict[str, Fit]:
    """Return a named fit for each netCDF file, and for the CSV files that share a Stan model and data file."""
    runs: dict[tuple[str, ...], list[Path]] = {}
    for path in dict.fromkeys(Path(text).expanduser() for text in paths):
        if not path.is_file():
            raise DataError(f"There is no file {str(path)!r}. Check the path.")
        key = _identify_stan_run(path) if path.suffix.lower() == ".csv" else (path.stem, str(path), "netCDF")
        runs.setdefault(key, []).append(path)
    names = [key[0] for key in runs]
    return {
        name if names.count(name) == 1 else str(files[0]): load(files, **options)
        for name, files in zip(names, runs.values(), strict=True)
    }


def _identify_stan_run(path: Path) -> tuple[str, str]:
    """Return the model name and data file from the header comments. RStan has neither, so its column names are used."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            comments = ""
            while (line := file.readline()).startswith("#"):
                comments += line
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    model = re.search(r"^#\s*model\s*=\s*(\S+)", comments, re.MULTILINE)
    data = re.search(r"^# data\s+#\s*file\s*=(.*)", comments, re.MULTILINE)
    if model is None:
        return "fit", line.strip()
    return model[1].removesuffix("_model"), data[1] if data else ""


def read_observed(path: str | None, column: str | None, table_options: Mapping[str, Any]) -> object:
    """Return the `observed` argument of `bv.load`, from Stan's JSON data file or a table."""
    if path is None:
        if column is not None:
            raise OptionError("--column names a variable in the file of --observed; give that too.")
        return None
    if Path(path).suffix.lower() != ".json":
        table = read_data(path, table_options)
        return dict(table.items()) if column is None else read_numbers(find_column(table, column))
    try:
        data = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"--observed {path} cannot be read as JSON: {error}") from error
    if column is None or not isinstance(data, dict):
        return data
    if column not in data:
        raise DataError(f"{path} has no {column!r}; it has {format_list(data, 'quoted', max_count=12)}.")
    return data[column]
