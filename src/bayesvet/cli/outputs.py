"""Validates the output paths before any fitting: each must be writable, and none may be an input."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bayesvet.errors import OptionError

_MAX_STEM_LENGTH = 60  # at up to 4 bytes a character, within the 255 that file systems allow


def validate_report_path(report_path: str | None, input_paths: Sequence[str]) -> None:
    if report_path is None:
        return
    path = Path(report_path).expanduser()
    _require_not_input("--report", path, input_paths)
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise OptionError(
            f"--report is {report_path!r}, but must end in .html or .json, as report.html does."
        )
    _require_writable("--report", path)


def prepare_fit_paths(
    output_directory: str | None, names: Sequence[str], input_paths: Sequence[str]
) -> dict[str, Path]:
    """Return a distinct file for each of the model `names` in `output_directory`, which is created if necessary."""
    if output_directory is None:
        return {}
    directory = Path(output_directory).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(
            f"--save cannot create the directory {output_directory!r}: {error.strerror}."
        ) from error
    paths: dict[str, Path] = {}
    used_stems: set[str] = set()
    for name in names:
        stem = base_stem = re.sub(r"\W+", "_", name).strip("_")[:_MAX_STEM_LENGTH] or "model"
        count = 1
        while stem.casefold() in used_stems:
            count += 1
            stem = f"{base_stem}-{count}"
        used_stems.add(stem.casefold())
        paths[name] = directory / f"{stem}.nc"
        _require_not_input("--save", paths[name], input_paths)
        _require_writable("--save", paths[name])
    return paths


def _require_not_input(option: str, path: Path, input_paths: Sequence[str]) -> None:
    for input_path in map(os.path.expanduser, input_paths):
        if os.path.exists(path) and os.path.exists(input_path) and os.path.samefile(path, input_path):
            raise OptionError(f"{option} would overwrite the input {input_path!r}; choose another name.")


def _require_writable(option: str, path: Path) -> None:
    if os.path.isdir(path):
        raise OptionError(f"{option} cannot write {str(path)!r}, which is a directory; choose another name.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OptionError(
            f"{option} cannot write in the directory {str(path.parent)!r}: {error.strerror}. Choose another path."
        ) from error
