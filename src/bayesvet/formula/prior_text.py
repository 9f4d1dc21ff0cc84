"""Priors as text, such as `"Normal(0, 1)"`: parsing and formatting."""

from collections.abc import Mapping

from bayesvet import distributions
from bayesvet.distributions import LKJ, Distribution, LKJCholesky
from bayesvet.distributions.correlations import SharedCorrelation
from bayesvet.errors import FormulaError, OptionError
from bayesvet.formula.brms_spellings import PRIOR_SPELLINGS
from bayesvet.formula.parsing.syntax import (
    Call,
    Expression,
    ListLiteral,
    Literal,
    Negation,
    fold_fraction,
    parse_expression,
)
from bayesvet.formula.shrinkage_priors import R2D2, Horseshoe
from bayesvet.graph.node import Node
from bayesvet.validation import get_signature

_EXAMPLES = '"Normal(0, 1)" or "Gamma(shape=2, rate=0.1)"'
_CLASSES = {
    name.lower(): vars(distributions)[name] for name in distributions.__all__ if name != "Distribution"
}
_CLASSES.update(horseshoe=Horseshoe, r2d2=R2D2, sharedcorrelation=SharedCorrelation)


def parse_prior(text: str) -> Distribution:
    """Return the distribution that `text` describes. Only distributions, numbers and lists can appear in it."""
    try:
        prior = _evaluate_node(parse_expression(text))
    except FormulaError as error:
        raise OptionError(
            f"Cannot read the prior {text[:200]!r}; write it like {_EXAMPLES}. {error}"
        ) from None
    if not isinstance(prior, Distribution):
        raise OptionError(f"The prior {text[:200]!r} is not a distribution; write it like {_EXAMPLES}.")
    return prior


def _evaluate_node(node: Expression) -> object:
    match node := fold_fraction(node):
        case Literal(_, float(number)):
            return number
        case Negation(_, Literal(_, float(number))):
            return -number
        case ListLiteral(_, items):
            return [_evaluate_node(item) for item in items]
        case Call(_, function, arguments, keywords):
            constructor = _CLASSES.get(function.removeprefix("bv.").replace("_", "").lower())
            if constructor is None:
                advice = f" Write {PRIOR_SPELLINGS[function]}." if function in PRIOR_SPELLINGS else ""
                raise FormulaError(f"There is no distribution {function!r}.{advice}")
            if constructor in (LKJ, LKJCholesky) and len(children := node.get_children()) == 1:
                return constructor(2, _evaluate_node(children[0]))  # A group term sets the size itself.
            keyword_values = {name: _evaluate_node(value) for name, value in keywords}
            return constructor(*map(_evaluate_node, arguments), **keyword_values)
    raise FormulaError(f"{node.source!r} is neither a number nor a distribution.")


def parse_priors(priors: object) -> dict[str, Distribution]:
    """Validate the `priors=` argument, and convert its text to distributions."""
    if priors is not None and not isinstance(priors, Mapping):
        raise OptionError('priors= is a dict from names to distributions, such as {"x": "Normal(0, 1)"}.')
    parsed = {}
    for name, prior in (priors or {}).items():
        parsed[str(name)] = prior = parse_prior(prior) if isinstance(prior, str) else prior
        if not isinstance(prior, Distribution) or not has_constant_arguments(prior):
            raise OptionError(
                f"The prior for {name!r} must be a distribution, such as {_EXAMPLES}, not {prior!r}."
            )
    return parsed


def has_constant_arguments(prior: Distribution) -> bool:
    return all(node.is_constant for node in prior.get_argument_nodes())


def is_built_in(prior: Distribution) -> bool:
    """Return whether `prior` consists of this package's distributions only, so that its text describes it fully."""
    return _CLASSES.get(type(prior).__name__.lower()) is type(prior) and all(
        map(is_built_in, prior.components)
    )


def format_prior(prior: object, digit_count: int | None = None) -> str:
    """Return `prior`, or an argument of one, as `parse_prior` reads it: exactly, or to `digit_count` digits."""
    if isinstance(prior, Node):
        return format_prior(prior.value.tolist(), digit_count)
    if isinstance(prior, list):
        return f"[{', '.join(format_prior(item, digit_count) for item in prior)}]"
    if isinstance(prior, float) and digit_count is not None:
        return f"{prior:.0f}" if 10**digit_count <= abs(prior) < 1e9 else f"{prior + 0:.{digit_count}g}"
    if not isinstance(prior, Distribution):
        return repr(prior).removesuffix(".0").replace("inf", "1e999")
    arguments = []
    for name, parameter in list(get_signature(type(prior).__init__).parameters.items())[1:]:
        value = vars(prior).get(f"{name}_", vars(prior).get(name))
        if value is not None and not (name == "size" and isinstance(prior, LKJ | LKJCholesky)):
            is_positional = (
                parameter.kind is not parameter.KEYWORD_ONLY and parameter.default is parameter.empty
            )
            arguments.append(("" if is_positional else f"{name}=") + format_prior(value, digit_count))
    return f"{type(prior).__name__}({', '.join(arguments)})"
