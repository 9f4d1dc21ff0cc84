"""The keys under which a saved fit stores a run and a sampler's state.

Each table maps a key of the file, which never changes, to a field's name in the code, which may.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesvet.fits.record import Run
from bayesvet.fits.state import Metric, State
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice

type Json = dict[str, Any]

RUN_FIELDS = {
    "method": "method",
    "seed": "seed",
    "options": "options",
    "tuned": "tuned",
    "notes": "notes",
    "findings": "findings",
    "complete": "complete",
    "seconds": "seconds",
}
# Of the `Options` of every method.
OPTION_FIELDS = {
    "chains": "chains",
    "draws": "draws",
    "warmup": "warmup",
    "target_accept": "target_accept",
    "max_tree_depth": "max_tree_depth",
    "metric": "metric",
    "recentre": "recentre",
    "steps": "steps",
    "family": "family",
    "max_steps": "max_steps",
}
TEMPERATURE_FIELDS = {
    "eta": "eta",
    "used": "used",
    "fitted": "fitted",
    "etas": "etas",
    "coverage": "coverage",
    "se": "se",
}
METRIC_FIELDS = {"centre": "centre", "scale": "scale", "directions": "directions", "stretches": "stretches"}
STATE_FIELDS = {"positions": "positions", "centring": "centring", "step_sizes": "step_sizes"}
_BIT_GENERATORS = {"PCG64": np.random.PCG64, "PCG64DXSM": np.random.PCG64DXSM, "SFC64": np.random.SFC64}


def _write_fields(record: object, fields: Mapping[str, str]) -> Json:
    return {key: vars(record)[name] for key, name in fields.items()}


def _read_fields(stored: Mapping[str, Any], fields: Mapping[str, str]) -> Json:
    return {name: stored[key] for key, name in fields.items()}


def _rename_keys(values: Json, names: Mapping[str, str]) -> Json:
    return {names.get(key, key): value for key, value in values.items()}


def _rename_nested_keys(options: Json, tuned: Json, is_writing: bool) -> tuple[Json, Json]:
    option_names, temperature_names = (
        {name: key for key, name in fields.items()} if is_writing else fields
        for fields in (OPTION_FIELDS, TEMPERATURE_FIELDS)
    )
    if "temperature" in tuned:
        tuned = tuned | {"temperature": _rename_keys(tuned["temperature"], temperature_names)}
    return _rename_keys(options, option_names), tuned


def _serialise_finding(finding: Finding) -> Json:
    """Return `finding` with its remedies as text. Format 1 has only the keys of `Finding.to_dict`."""
    return finding.to_dict() | {
        "headline": finding.headline,
        "evidence": finding.evidence,
        "subject": finding.subject,
        "command_line_advice": replace(finding, interface="command_line").advice,
    }


def _parse_finding(stored: Json) -> Finding:
    return Finding(
        stored["check"],
        stored["level"],
        stored["value"],
        stored["headline" if "headline" in stored else "message"],
        evidence=stored.get("evidence", ""),
        subject=tuple(stored.get("subject", ())),
        remedies=[Advice(stored["advice"], stored.get("command_line_advice"))] if stored["advice"] else [],
    )


def serialise_run(run: Run) -> Json:
    options, tuned = _rename_nested_keys(run.options, run.tuned, is_writing=True)
    findings = [_serialise_finding(finding) for finding in run.findings]
    return _write_fields(run, RUN_FIELDS) | {"options": options, "tuned": tuned, "findings": findings}


def parse_run(stored: Json) -> Run:
    options, tuned = _rename_nested_keys(stored["options"], stored["tuned"], is_writing=False)
    findings = [_parse_finding(finding) for finding in stored["findings"]]
    return Run(
        **_read_fields(stored | {"options": options, "tuned": tuned, "findings": findings}, RUN_FIELDS)
    )


def serialise_state(state: State) -> tuple[Json, dict[str, np.ndarray]]:
    """Return the entries of the file's description, and the arrays of the group `sampler_state`."""
    generators = [generator.bit_generator.state for generator in state.generators]
    arrays = _write_fields(state, STATE_FIELDS) | _write_fields(state.metric, METRIC_FIELDS)
    return {"generators": generators, "tuning": state.tuning}, arrays


def parse_state(description: Json, arrays: Mapping[str, np.ndarray]) -> State:
    generators = []
    for stored in description["generators"]:
        bit_generator = _BIT_GENERATORS[stored["bit_generator"]]()
        bit_generator.state = stored
        generators.append(np.random.Generator(bit_generator))
    metric = Metric(**_read_fields(arrays, METRIC_FIELDS))
    return State(
        **_read_fields(arrays, STATE_FIELDS),
        metric=metric,
        generators=generators,
        tuning=description["tuning"],
    )
