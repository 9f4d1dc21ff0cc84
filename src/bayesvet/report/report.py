"""`bv.vet` and its result."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from bayesvet.checks.diagnostics.summary import compute_summary_rows
from bayesvet.checks.misfit.scan import read_optional_table
from bayesvet.checks.sensitivity.alternatives import Alternatives, validate_alternatives
from bayesvet.comparison.cross_validation.loo import Loo
from bayesvet.effects.headline import validate_effect_names
from bayesvet.errors import OptionError
from bayesvet.fits.fit import Fit
from bayesvet.report.effect_tables import serialise_results
from bayesvet.report.provenance import get_versions
from bayesvet.results.finding import Finding
from bayesvet.runtime.atomic_write import open_atomic_path
from bayesvet.validation import validate_level, validate_types
from bayesvet.workflow.assessment import Assessment, Request
from bayesvet.workflow.checked_fit import CheckedFit
from bayesvet.workflow.vet import assess_fits


class Report(Assessment):
    """The result of `bv.vet`. It prints as a summary, and `save` writes it in full."""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as data for strict JSON, with None for each number that is NaN or infinite."""
        return convert_to_json_types(
            {
                "ok": self.ok,
                "verdicts": [asdict(verdict) for verdict in self.verdicts],
                "models": {name: self._serialise_model(model) for name, model in self.models.items()},
                "comparison": {
                    "winner": self.winner,
                    "table": self.ranking,
                    "findings": self._serialise_findings(self.comparison.findings),
                },
                "notes": self.all_notes,
                "level": self.request.level,
                "seed": self.seed,
                "command": self.command,
                "versions": get_versions(),
            }
        )

    def to_json(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), allow_nan=False, indent=2)

    def to_html(self) -> str:
        """Return the full report as a self-contained HTML page."""
        from bayesvet.report.html import render_page

        return render_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html()` to `path`, or `to_json()` if it ends in `.json`. The file is replaced atomically."""
        validate_types(path=path)
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".htm", ".json"):
            raise OptionError(f"`path` is {str(path)!r}, but must end in .html or .json.")
        text = self.to_json() if suffix == ".json" else self.to_html()
        with open_atomic_path(path, "the report") as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")

    def format_summary(self, *, width: int = 100, use_colour: bool = False) -> str:
        """Return the summary as lines of at most `width` terminal cells."""
        from bayesvet.report.terminal import render_text

        return render_text(self, width=width, use_colour=use_colour)

    def __repr__(self) -> str:
        return self.format_summary()

    def _repr_html_(self) -> str:
        from bayesvet.report.html import render_notebook

        return render_notebook(self)

    def _serialise_findings(self, findings: Iterable[Finding]) -> list[object]:
        return [self.adapt_finding(finding).to_dict() for finding in findings]

    def _serialise_model(self, model: CheckedFit) -> dict[str, object]:
        loo, regression = model.loo, model.regression
        score = None
        if isinstance(loo, Loo):
            score = {"elpd": loo.elpd, "se": loo.se, "p": loo.p, "reliable": loo.reliable}
        return {
            "formula": regression.formula if regression else None,
            "family": regression.family if regression else None,
            "link": regression.link if regression else None,
            "method": model.fit.run.method,
            "chains": model.fit.shape[0],
            "draws": model.fit.shape[1],
            "summary": compute_summary_rows(model.fit),
            "findings": self._serialise_findings(model.findings),
            "loo": score,
            **serialise_results(model),
        }


def vet(
    fits: Fit | Mapping[str, Fit],
    *,
    effects: Sequence[str] | str | None = None,
    level: float = 0.95,
    alternatives: Alternatives | None = None,
    data: object = None,
    seed: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> Report:
    """Run the diagnostics, the misfit scan, predictive checks, LOO and a prior sensitivity analysis of each fit.

    Args:
        fits: A fit, or a dict of named fits to the same data, which are also compared.
        effects: The predictors whose effects, on the response's scale, the report leads with and tests for sensitivity.
            The default is every predictor of a formula, up to 12.
        level: The probability of the credible intervals.
        alternatives: As in `bv.sensitivity`: "auto", or other models under which to estimate the effects again.
        data: The table of the fitted rows, whose columns the misfit scan tries as groupings, times and predictors. A
            regression remembers its own, unless it was loaded from a file.
        seed: The seed of the replicates and refits. The default is that of the first fit that has one.
        executor: Runs the refits. By default, threads do.
        progress: Whether to show progress. If None, only long runs in a terminal or notebook show it.

    Returns:
        The verdicts, effects and findings. A check that cannot run is reported as skipped, with the reason.
    """
    validate_types(effects=effects, seed=seed, executor=executor, progress=progress)
    named_fits = _name_fits(fits)
    if alternatives is not None:
        validate_alternatives(alternatives)
    if effects is not None:
        effects = validate_effect_names((fit.model for fit in named_fits.values()), effects)
    request = Request(effects, validate_level(level), alternatives, has_data=data is not None)
    return Report(
        **vars(assess_fits(named_fits, request, read_optional_table(data), seed, executor, progress))
    )


def _name_fits(fits: object) -> dict[str, Fit]:
    """Return `fits` as a dict. A single fit is named after its family or its model function."""
    if isinstance(fits, Fit):
        if fits.model is None:
            return {"fit": fits}
        regression = fits.model.metadata.regression
        return {regression.family if regression else fits.model.name: fits}
    if not isinstance(fits, Mapping) or not fits:
        actual = "an empty dict" if isinstance(fits, Mapping) else f"a {type(fits).__name__}"
        raise OptionError(f"bv.vet needs a fit or a dict of fits, not {actual}; see bv.fit and bv.load.")
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise OptionError(f"`{name}` is a {type(fit).__name__}, not a fit; see bv.fit and bv.load.")
    named_fits = {str(name): fit for name, fit in fits.items()}
    if len(named_fits) < len(fits):
        raise OptionError("Two keys of `fits` are equal as strings; give each fit a distinct name.")
    return named_fits


def convert_to_json_types(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_to_json_types(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
