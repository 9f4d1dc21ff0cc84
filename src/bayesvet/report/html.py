"""The report as HTML: a self-contained page, and a summary for notebooks."""

import inspect
from functools import cache

import jinja2
from markupsafe import Markup

from bayesvet.models.model import Model
from bayesvet.report import effect_tables, provenance, tables
from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.formatting import CODE_SPAN
from bayesvet.workflow.assessment import Assessment
from bayesvet.workflow.checked_fit import QUESTIONS

_MAX_MODEL_LINES, _MAX_MODEL_LINE_LENGTH = 80, 300


@cache
def _build_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayesvet.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else escape_control_characters(value),
    )
    environment.filters.update(markup=_format_code_spans)
    environment.globals.update(questions=QUESTIONS, tables=tables, effect_tables=effect_tables)
    return environment


def _format_code_spans(text: str) -> Markup:
    """Return `text` escaped, with each span in backticks as a code element."""
    parts = CODE_SPAN.split(escape_control_characters(text))
    del parts[1::3]  # the delimiters
    return Markup().join(
        Markup("<code>{}</code>").format(part.strip(" ")) if index % 2 else part
        for index, part in enumerate(parts)
    )


def render_page(assessment: Assessment, template: str = "page.html", **variables: object) -> str:
    """Render `template`, which is the page or extends it with further `variables`."""
    from bayesvet.report import panels  # It imports Matplotlib, which the notebook summary does not need.

    ranked_names = dict.fromkeys([*(row["model"] for row in assessment.ranking), *assessment.models])
    return (
        _build_environment()
        .get_template(template)
        .render(
            report=assessment,
            ranked_models=[assessment.models[name] for name in ranked_names],
            panels=panels,
            render_svg=panels.SvgRenderer(assessment.interface),
            describe_model=_describe_model,
            reproducing_call=assessment.command or provenance.format_python_call(assessment),
            versions=provenance.get_versions(),
            **variables,
        )
    )


def render_notebook(assessment: Assessment, template: str = "notebook.html", **variables: object) -> str:
    return _build_environment().get_template(template).render(report=assessment, **variables)


def _describe_model(model: Model) -> str:
    """Return the printed form of `model`, which lists its priors, truncated if it is long."""
    lines = [line[:_MAX_MODEL_LINE_LENGTH] for line in inspect.cleandoc(repr(model)).splitlines()]
    if len(lines) > _MAX_MODEL_LINES:
        lines[_MAX_MODEL_LINES:] = [f"... and {len(lines) - _MAX_MODEL_LINES:,} more lines"]
    return "\n".join(lines)
