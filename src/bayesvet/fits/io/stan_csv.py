"""Reads the CSV output of CmdStan and RStan: one file for each chain, with the settings in comments."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayesvet.errors import DataError
from bayesvet.fits.fit import Fit
from bayesvet.fits.io.sampler_statistics import normalise_stats
from bayesvet.fits.record import Run

_SETTING = re.compile(r"#\s*(\w+)\s*=\s*(\S+)")
_COLUMN = re.compile(r"(.+?)((?:\.[0-9]{1,9})*)")
_RSTAN_METHODS = {
    **dict.fromkeys(("meanfield", "fullrank"), "variational"),
    **dict.fromkeys(("lbfgs", "bfgs", "newton"), "optimize"),
}
_APPROXIMATION_COLUMNS = {"log_g__", "log_q__", "lp_approx__"}
_CHAIN_COLUMNS = {".chain", "chain__"}


@dataclass(frozen=True)
class _Chain:
    """The draws after warm-up, as `rows` of shape (draw, column). `interface` is "CmdStan" or "RStan"."""

    columns: list[str]
    rows: np.ndarray
    max_depth: int | None
    interface: str


@dataclass(frozen=True)
class _Settings:
    """The `name = value` comments of the file at `path`."""

    path: Path
    values: dict[str, str]

    def get_text(self, name: str) -> str:
        return self.values.get(name, "").lower()

    def get_integer(self, *names: str) -> int | None:
        """Return the value of the first of `names` that is present."""
        for name in (name for name in names if name in self.values):
            if not re.fullmatch(r"[0-9]{1,12}", text := self.values[name]):
                raise DataError(f"{self.path} is damaged: its `{name}` is {text!r}, not an integer.")
            return int(text)
        return None


def read_cmdstan(paths: Sequence[Path]) -> Fit:
    """Return the fit in `paths`, without warm-up. Columns that end in `__` are its `stats`."""
    chains = [_read_chain(path) for path in paths]
    first = chains[0]
    index_by_digest: dict[bytes, int] = {}
    for index, (path, chain) in enumerate(zip(paths, chains, strict=True)):
        if chain.columns != first.columns:
            raise DataError(f"{path} has other columns than {paths[0]}; give the chains of one run.")
        if len(chain.rows) != len(first.rows):
            raise DataError(
                f"{path} holds {len(chain.rows):,} draws after warm-up and {paths[0]} holds {len(first.rows):,}; "
                "give chains of equal length, from one run."
            )
        if (earlier := index_by_digest.setdefault(hashlib.sha256(chain.rows.data).digest(), index)) != index:
            raise DataError(f"{path} holds the same draws as {paths[earlier]}; give each chain once.")
    variables = _assemble_variables(first.columns, np.stack([chain.rows for chain in chains]), paths[0])
    stats = normalise_stats({name: variables.pop(name) for name in list(variables) if name.endswith("__")})
    max_depths = [chain.max_depth for chain in chains]
    if "tree_depth" in stats and None not in max_depths:
        stats["reached_max_treedepth"] = stats["tree_depth"] >= np.array(max_depths)[:, None]
    return Fit(variables, stats, run=Run(first.interface))


def _read_chain(path: Path) -> _Chain:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text, so Stan did not write it.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    settings = _Settings(path, {match[1]: match[2] for line in lines if (match := _SETTING.match(line))})
    header, *rows = [line for line in lines if not line.startswith("#")] or [""]
    columns = [column.strip() for column in header.split(",")]
    _require_sampler_output(columns, settings)
    warmup_count, draw_count = _count_rows(lines, len(rows), settings)
    rows = rows[warmup_count:]
    if not rows or len(rows) != draw_count:
        raise DataError(
            f"{path} holds {len(rows):,} draws, but should hold {max(draw_count, 1):,}; it is truncated or still "
            "being written."
        )
    # Stan ends every row with a line feed.
    if "stan_version_major" in settings.values and text.endswith(rows[-1]):
        raise DataError(f"{path} ends inside its last draw; it is truncated or still being written.")
    try:
        values = np.loadtxt(rows, delimiter=",", comments=None, ndmin=2)
    except ValueError as error:
        raise DataError(f"{path} is truncated or damaged: {str(error).partition(';')[0]}") from None
    if values.shape[1] != len(columns):
        raise DataError(f"{path} is damaged: it names {len(columns)} columns, and has {values.shape[1]}.")
    interface = "RStan" if "sampler_t" in settings.values else "CmdStan"
    return _Chain(columns, values, settings.get_integer("max_depth", "max_treedepth"), interface)


def _require_sampler_output(columns: list[str], settings: _Settings) -> None:
    """Raise a DataError unless the file holds one Markov chain on the scale of the model's parameters."""
    path = settings.path
    method = settings.get_text("method") or _RSTAN_METHODS.get(settings.get_text("algorithm"))
    method = method or ("variational" if _APPROXIMATION_COLUMNS & set(columns) else "sample")
    if method not in ("sample", "sampling"):
        raise DataError(f"{path} comes from Stan's method `{method}`; only `sample` can be read.")
    if "lp__" not in columns:
        raise DataError(
            f"{path} has no column `lp__`, so it is not a fit by Stan; give the sampler's output."
        )
    if chain_columns := _CHAIN_COLUMNS & set(columns):
        raise DataError(
            f"{path} has a column `{min(chain_columns)}`, so it is an export of several chains; give the files that "
            "Stan wrote, one for each chain."
        )
    names = [column for column in columns if not column.endswith("__")]
    positions = names[: len(names) // 3]
    if positions and names == [prefix + name for prefix in ("", "p_", "g_") for name in positions]:
        raise DataError(
            f"{path} is Stan's diagnostic file, which holds unconstrained values, momenta and gradients; give the "
            "sampler's output file."
        )


def _count_rows(lines: list[str], row_count: int, settings: _Settings) -> tuple[int, int]:
    """Return the number of warm-up rows among the `row_count` rows of `lines`, and the expected number of draws.

    CmdStan states `num_warmup` and `num_samples`; RStan states `warmup` and their sum, `iter`. Each phase is thinned
    separately. The comment that ends adaptation takes precedence, since some versions ignore `save_warmup`.
    """
    thin = settings.get_integer("thin") or 1
    warmup = settings.get_integer("num_warmup", "warmup") or 0
    samples = settings.get_integer("num_samples")
    if samples is None and (iterations := settings.get_integer("iter")) is not None:
        samples = iterations - warmup
    draw_count = None if samples is None else math.ceil(samples / thin)
    warmup_count = math.ceil(warmup / thin)
    marker = next(
        (index for index, line in enumerate(lines) if line.startswith("# Adaptation terminated")), None
    )
    rows_before_marker = sum(not line.startswith("#") for line in lines[: marker or 0]) - 1
    is_fixed = "fixed_param" in (settings.get_text("algorithm"), settings.get_text("sampler_t"))
    if rows_before_marker >= 0:
        warmup_count = rows_before_marker
    elif is_fixed or not (
        settings.get_text("save_warmup") in ("1", "true") or row_count - warmup_count == draw_count
    ):
        warmup_count = 0
    return warmup_count, row_count - warmup_count if draw_count is None else draw_count


def _assemble_variables(columns: list[str], values: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    """Return the arrays whose elements are `columns`, with one-based subscripts as in `m.2.1`."""
    columns_by_name: dict[str, list[tuple[tuple[int, ...], int]]] = {}
    for index, column in enumerate(columns):
        if not (parts := _COLUMN.fullmatch(column)):
            raise DataError(f"{path} is damaged: column {index + 1} has no name.")
        columns_by_name.setdefault(parts[1], []).append((tuple(map(int, parts[2].split(".")[1:])), index))
    variables = {}
    for name, elements in columns_by_name.items():
        indices, order = zip(*sorted(elements), strict=True)
        shape = indices[-1]
        expected = (tuple(i + 1 for i in index) for index in np.ndindex(*shape))
        if math.prod(shape) != len(indices) or indices != tuple(expected):
            raise DataError(f"{path} is damaged: the columns of `{name}` do not fill an array once each.")
        variables[name] = values[:, :, list(order)].reshape(*values.shape[:2], *shape)
    return variables
