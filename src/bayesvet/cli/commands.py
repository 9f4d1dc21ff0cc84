"""The commands and their options. Numerical libraries are imported only once the arguments have been accepted."""

import gc
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, override

import click

from bayesvet import __version__
from bayesvet.cli.outputs import prepare_fit_paths, validate_report_path
from bayesvet.errors import BayesvetError, BayesvetWarning, DataError
from bayesvet.inference.methods import METHODS
from bayesvet.results.escaping import escape_control_characters

if TYPE_CHECKING:
    from bayesvet.report.report import Report

EXIT_CHECK_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130
_IMPROVED_NAME = "improved"

type _Callback = Callable[..., int]


class _CommandGroup(click.Group):
    @override
    def invoke(self, ctx: click.Context) -> object:
        """Raise `DataError` in place of `EOFError`, which Click would report as an interruption."""
        try:
            return super().invoke(ctx)
        except EOFError as error:
            raise DataError(
                f"An input ended unexpectedly ({error!r}). Check that no file is truncated."
            ) from error


class _FamilyOption(click.Option):
    @override
    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        """List the registered families, whose module is too slow to import for anything but the help."""
        from bayesvet.formula.families import FAMILIES

        self.help = f"{', '.join(FAMILIES)}. Repeat it to compare families. [default: normal]"
        return super().get_help_record(ctx)


def _validate_level(_context: click.Context, _option: click.Parameter, level: float) -> float:
    if not 0 < level < 1:
        raise click.BadParameter(f"{level:g} is not between 0 and 1, as 0.95 is.")
    return level


def _combine_options(*options: Callable[[_Callback], _Callback]) -> Callable[[_Callback], _Callback]:
    def add_options(callback: _Callback) -> _Callback:
        for option in reversed(options):
            callback = option(callback)
        return callback

    return add_options


_add_report_options = _combine_options(
    click.option(
        "--effect",
        "effects",
        multiple=True,
        metavar="COLUMN",
        help="A predictor whose effect to report. Repeatable. [default: all, up to 12]",
    ),
    click.option(
        "--level",
        type=float,
        default=0.95,
        show_default=True,
        metavar="P",
        callback=_validate_level,
        help="The probability of the credible intervals.",
    ),
    click.option("--report", "report_path", metavar="FILE.html", help="Write the full report, with plots."),
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, and nothing else."),
    click.option(
        "--strict", is_flag=True, help="Exit with status 1 if a check failed, or draws could not be judged."
    ),
    click.option(
        "--seed",
        type=click.IntRange(min=0),
        metavar="N",
        help="Makes the run reproducible. [default: random]",
    ),
)
_add_table_options = _combine_options(
    click.option("--sheet", metavar="NAME", help="The workbook's sheet: its name, or its index from 0."),
    click.option("--encoding", metavar="NAME", help="Of a text file, such as cp1252. [default: utf-8]"),
    click.option("--delimiter", metavar="CHAR", help="The character between cells; \\t for a tab."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--header", type=click.IntRange(min=1), metavar="LINE", help="The line of column names."),
    click.option(
        "--missing",
        multiple=True,
        metavar="CODE",
        callback=lambda _context, _option, codes: codes or None,
        help="A code for a missing value, such as -99. Repeatable.",
    ),
)


@click.group(
    cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="bayesvet", message="%(prog)s %(version)s")
def bayesvet() -> None:
    """Fit Bayesian models, then ask whether the draws, the model and the conclusions can be trusted.

    \b
    Examples:
      bayesvet check scores.csv "score ~ hours + (1 | school)" --report report.html
      bayesvet audit fit.nc

    The exit status is 0 when the command ran, 1 when --strict is set and a check failed, and 2 for bad input.
    """


@bayesvet.command(short_help="Fit models to a table, vet each and compare them.")
@click.argument("data")
@click.argument("formulas", nargs=-1, required=True, metavar="FORMULA...")
@click.option("--family", "families", cls=_FamilyOption, multiple=True, metavar="F")
@click.option("--link", metavar="L", help="The link of every family, such as probit. [default: the family's]")
@click.option(
    "--prior", "priors", multiple=True, metavar="NAME=DIST", help="For each model that has NAME. Repeatable."
)
@click.option("--improve", is_flag=True, help="Repair the model, and show whether its effects survive.")
@_add_report_options
@click.option("--save", "output_directory", metavar="DIR", help="Save each fit in DIR, as MODEL.nc.")
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default="nuts",
    show_default=True,
    help="The inference method.",
)
@click.option("--chains", type=click.IntRange(min=1), metavar="N", help="The number of chains.")
@click.option(
    "--draws", type=click.IntRange(min=1), metavar="N", help="In each chain. By default, as many as needed."
)
@_add_table_options
def check(
    data: str,
    formulas: Sequence[str],
    families: Sequence[str],
    link: str | None,
    priors: Sequence[str],
    improve: bool,
    effects: Sequence[str],
    level: float,
    report_path: str | None,
    as_json: bool,
    strict: bool,
    seed: int | None,
    output_directory: str | None,
    method: str,
    chains: int | None,
    draws: int | None,
    **table_options: Any,
) -> int:
    """Fit every FORMULA with every family to the table DATA, vet each fit, and compare them.

    DATA is a CSV, TSV, Excel, Parquet, Feather or Stata file. A FORMULA is written as for lme4, in quotes.
    Alternatively, FILE.py:NAME runs that file and takes the model function NAME, whose arguments are columns of
    the table.

    \b
    Examples:
      bayesvet check counts.csv "days ~ sex + age" --family poisson --family negative_binomial
      bayesvet check scores.xlsx "score ~ hours" "score ~ hours + (1 | school)" --report report.html
      bayesvet check scores.csv "score ~ hours" --prior "hours=Normal(0, 2)" --seed 1 --save fits
      bayesvet check trial.csv "cured ~ arm + age" --family bernoulli --link probit --effect arm
      bayesvet check trial.csv "score ~ arm + week + (1 | patient)" --effect arm --improve
      bayesvet check scores.csv models.py:growth --json
    """
    input_paths = [data, *formulas]
    validate_report_path(report_path, input_paths)
    with _suspend_garbage_collection():
        from bayesvet.cli.inputs import build_models, collect_table_notes, read_data

    with warnings.catch_warnings(record=True, action="always", category=BayesvetWarning) as caught:
        table = read_data(data, table_options)
        models, notes = build_models(table, formulas, families, priors, link)
    notes = [*collect_table_notes(caught), *notes]
    if improve and (len(models) > 1 or any(model.function for model in models.values())):
        raise click.UsageError(
            "--improve needs one formula and one family. Without it, the findings give the remedies for any model."
        )
    fit_paths = prepare_fit_paths(output_directory, [*models, *[_IMPROVED_NAME] * improve], input_paths)
    with _suspend_garbage_collection():
        from bayesvet.effects.headline import validate_effect_names
        from bayesvet.report.report import vet
        from bayesvet.workflow.fitting import fit
        from bayesvet.workflow.vet import generate_short_seed

    if effects:
        validate_effect_names(models.values(), effects)  # before the time is spent on fitting
    seed = generate_short_seed() if seed is None else seed
    options: dict[str, Any] = {key: count for key, count in (("chains", chains), ("draws", draws)) if count}
    fits = {}
    for name, model in models.items():
        fits[name] = fit(model, method=method, seed=seed, **options)
        if fit_paths:
            fits[name].save(fit_paths[name])
    # A regression holds its own table, but a model function has only the columns that it takes.
    lengths = {y.value.shape[:1] for model in models.values() for y in model.observed.values()}
    needs_table = any(model.function for model in models.values()) and lengths == {(len(table),)}
    report: Report
    if improve:
        from bayesvet.report.improvement import improve_model

        result = improve_model(fits.popitem()[1], effects=effects or None, level=level, seed=seed)
        if fit_paths:
            result.fit.save(fit_paths[_IMPROVED_NAME])
        result.report.formula_argument = formulas[0]
        report = result.report
    else:
        report = vet(
            fits, effects=effects or None, level=level, data=table if needs_table else None, seed=seed
        )
    report.notes = notes
    _write_report(report, report_path, as_json, [f"Fits saved in {output_directory}"] if fit_paths else [])
    if improve and result.outcome == "interrupted":
        return EXIT_INTERRUPTED
    return EXIT_CHECK_FAILED if strict and not report.ok else 0


@bayesvet.command(short_help="Vet saved fits from any sampler, and compare them.")
@click.argument("fits", nargs=-1, required=True, metavar="FIT...")
@_add_report_options
@click.option("--log-likelihood", metavar="NAME", help="The pointwise log likelihood. [default: log_lik]")
@click.option("--replicates", metavar="NAME", help="The replicated data. [default: y_rep]")
@click.option("--observed", metavar="FILE", help="The observed data: Stan's JSON data file, or a table.")
@click.option("--column", metavar="NAME", help="The response in that file. [default: y, for y_rep]")
@click.option(
    "--data", "table_path", metavar="FILE", help="The table of the fitted rows, for the misfit scan."
)
@_add_table_options
def audit(
    fits: Sequence[str],
    effects: Sequence[str],
    level: float,
    report_path: str | None,
    as_json: bool,
    strict: bool,
    seed: int | None,
    log_likelihood: str | None,
    replicates: str | None,
    observed: str | None,
    column: str | None,
    table_path: str | None,
    **table_options: Any,
) -> int:
    """Vet each saved FIT, and compare them.

    A FIT is a netCDF file from bayesvet, PyMC, nutpie or NumPyro, or CmdStan's CSV files. Those that name the same
    Stan model and data file are the chains of one fit. A check that needs what a fit lacks is listed as skipped.

    \b
    Examples:
      bayesvet audit fits/poisson.nc fits/negative_binomial.nc --report report.html
      bayesvet audit output_*.csv --observed data.json
      bayesvet audit output_*.csv --log-likelihood ll --replicates new --observed d.csv --column score
    """
    validate_report_path(report_path, [*fits, *filter(None, [observed, table_path])])
    with _suspend_garbage_collection():
        from bayesvet.cli.inputs import read_data
        from bayesvet.cli.saved_fits import load_fits, read_observed
        from bayesvet.report.report import vet

    data = read_observed(observed, column, table_options)
    loaded = load_fits(fits, log_likelihood=log_likelihood, replicates=replicates, observed=data)
    table = read_data(table_path, table_options) if table_path else None
    report = vet(loaded, effects=effects or None, level=level, data=table, seed=seed)
    if any(
        "posterior_predictive" in fit.groups and "observed_data" not in fit.groups for fit in loaded.values()
    ):
        report.notes = ["The predictive checks need the observed data; give them with --observed."]
    _write_report(report, report_path, as_json, [])
    return EXIT_CHECK_FAILED if strict and not report.ok else 0


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """For imports: modules are never garbage, yet the collector would spend a tenth of a short run scanning them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _write_report(report: Report, report_path: str | None, as_json: bool, status_lines: list[str]) -> None:
    """Record the command in `report`, print it, save it to `report_path`, and then print `status_lines`."""
    context = click.get_current_context()
    seed_arguments = ["--seed", str(report.seed)] if context.params["seed"] is None else []
    report.command = shlex.join(["bayesvet", *context.obj, *seed_arguments])
    if as_json:
        click.echo(report.to_json())
    else:
        width = max(min(shutil.get_terminal_size((100, 24)).columns, 100), 60)
        use_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        click.echo(report.format_summary(width=width, use_colour=use_colour) + "\n", sys.stdout)
    if report_path:
        with _suspend_garbage_collection():
            import_module("bayesvet.report.panels")
        report.save(report_path)
        status_lines = [*status_lines, f"Report written to {report_path}"]
    elif not as_json:
        status_lines = [*status_lines, "Add --report report.html for every check and estimate, with plots."]
    for line in status_lines:
        click.echo(escape_control_characters(line), sys.stderr if as_json else sys.stdout)


def run_command(arguments: Sequence[str]) -> int:
    """Run `bayesvet` with `arguments`, and return its exit status."""
    try:
        with warnings.catch_warnings(action="ignore", category=BayesvetWarning):  # The report repeats them.
            return bayesvet.main(list(arguments), "bayesvet", standalone_mode=False, obj=list(arguments))
    except click.exceptions.NoArgsIsHelpError as error:
        message = error.format_message()
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "bayesvet"
        message = f"Error: {error.format_message()} See `{command_path} --help`."
    except BayesvetError as error:
        message = f"Error: {error.render('command_line')}"
    except click.Abort:
        click.echo("Interrupted.", sys.stderr)
        return EXIT_INTERRUPTED
    click.echo(escape_control_characters(message), sys.stderr)
    return EXIT_BAD_INPUT
