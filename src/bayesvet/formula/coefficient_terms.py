"""What each population-level coefficient means: its term, its reference levels, and the ratio that is its exp."""

from collections.abc import Iterator

from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.design import DesignMatrix, has_sum_contrasts
from bayesvet.formula.parsing.algebra import Product, format_product
from bayesvet.formula.parsing.equations import MEAN
from bayesvet.formula.parsing.syntax import Call, Name, list_column_names
from bayesvet.formula.response.categorical import label_thresholds
from bayesvet.formula.terms.basis import BasisTerm
from bayesvet.formula.terms.ordinal import CategorySpecificTerm
from bayesvet.formula.terms.population import PopulationTerm
from bayesvet.models.metadata import Coefficient
from bayesvet.tables.columns import CategoricalColumn

_TIME_FAMILIES = ("weibull", "exponential", "loglogistic")


def describe_coefficients(builder: RegressionBuilder) -> Iterator[Coefficient]:
    """Yield the slopes of every linear predictor of `builder`, in order. Intercepts and cutpoints are left out."""
    for key, predictors in builder.predictors.items():
        prefixes = ["" if key == MEAN else f"{key}_"]
        if key == MEAN and builder.family.name == "categorical":
            prefixes = [f"{level}_" for level in builder.response.levels[1:]]
        ratio = _name_mean_ratio(builder) if key == MEAN else _name_auxiliary_ratio(builder, key)
        for prefix, predictor in zip(prefixes, predictors, strict=False):
            smoothed = {
                x for term in predictor.terms if isinstance(term, BasisTerm) for x in term.get_variables()
            }
            for term, design, _ in predictor:
                if not (isinstance(term, PopulationTerm) and isinstance(design, DesignMatrix)):
                    continue
                slopes = list(zip(design.names, design.products, strict=True))
                if isinstance(term, CategorySpecificTerm):
                    slopes = term.name_slopes(design, label_thresholds(builder.response.levels))
                for column, product in slopes:
                    name, reference = prefix + column, _describe_reference(builder, product, column)
                    kind = f"ratio of {ratio}s" if ratio and len(product) > 1 else ratio
                    # The linear part of a smooth is not the effect of its variable.
                    is_smooth_part = any(x in smoothed and f"{x.source}[" not in column for x in product)
                    yield Coefficient(
                        f"`{name}`" if name.startswith("_") else name,
                        format_product(product),
                        prefix,
                        "" if is_smooth_part else kind,
                        reference,
                        tuple(list_column_names(product)),
                    )


def _describe_reference(builder: RegressionBuilder, product: Product, column_name: str) -> str:
    """Return what the factors of `product` are contrasted with in the design column `column_name`."""
    references = []
    for factor in product:
        if f"{factor.source}[S." in column_name and has_sum_contrasts(factor):
            references.append(f"the mean of the levels of {factor.source}")
        elif f"{factor.source}[T." in column_name:
            values = builder.evaluator.evaluate_factor(factor)
            if isinstance(values, CategoricalColumn):
                references.append(f"{factor.source} = {values.levels[0]}")
    return ", ".join(references)


def _name_mean_ratio(builder: RegressionBuilder) -> str:
    """Return the name of exp(coefficient) in the formula of the mean, or "" if it is no ratio."""
    family, response = builder.family, builder.formula.response
    link, support = family.find_link(builder.link_name).name, family.response_type.support
    is_probability = family.default_link.name == "logit" and family.response_type.has_mean_link
    is_logarithm = (
        isinstance(response, Call) and response.function == "log" and isinstance(response.arguments[0], Name)
    )
    match link:
        case "logit":
            return "odds ratio"
        case "cloglog" if is_probability and support.discrete:
            return "hazard ratio"
        case "log" if family.name == "cox":
            return "hazard ratio"
        case "log" if family.name in _TIME_FAMILIES:
            return "time ratio"
        case "log" if support.discrete:
            return "risk ratio" if is_probability else "rate ratio"
        case "log":
            return "mean ratio"
        case "identity" if family.response_type.link_suffix or is_logarithm:
            return "time ratio" if "event" in builder.formula.modifiers else "geometric mean ratio"
    return ""


def _name_auxiliary_ratio(builder: RegressionBuilder, name: str) -> str:
    links = {auxiliary.name: auxiliary.link.name for auxiliary in builder.family.auxiliaries}
    return {"logit": "odds ratio", "log": f"{name} ratio"}.get(links.get(name, ""), "")
