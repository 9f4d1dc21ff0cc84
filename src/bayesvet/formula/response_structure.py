"""The graphs of a regression's linear predictors, for the decomposition of its variance."""

from collections.abc import Mapping
from dataclasses import replace

from bayesvet.formula.builder import RegressionBuilder
from bayesvet.formula.predictor import LinearPredictor
from bayesvet.models.linear_predictors import PredictorGraph, ResponseStructure
from bayesvet.models.variables import Parameter


def describe_response(builder: RegressionBuilder, parameters: Mapping[str, Parameter]) -> ResponseStructure:
    """Return the structure of the model that `builder` declared. `parameters` hold the priors in force."""
    family, link = builder.family, builder.family.find_link(builder.link_name)
    predictors = {
        key: [_split_predictor(predictor, parameters) for predictor in group]
        for key, group in builder.predictors.items()
    }
    auxiliaries = builder.auxiliary_nodes | {
        auxiliary.name: auxiliary.link.inverse(predictors[auxiliary.name][0].fitted)
        for auxiliary in family.auxiliaries
        if auxiliary.name in predictors
    }
    return ResponseStructure(family.name, link.name, link.inverse, predictors, auxiliaries)


def _split_predictor(predictor: LinearPredictor, parameters: Mapping[str, Parameter]) -> PredictorGraph:
    effects = [term.get_random_effects(design, nodes, parameters) for term, design, nodes in predictor]
    terms, designs, nodes = (
        [item for item, term_effects in zip(items, effects, strict=True) if not term_effects]
        for items in (predictor.terms, predictor.designs, predictor.nodes)
    )
    population = replace(predictor, terms=terms, designs=designs, nodes=nodes)  # type: ignore[arg-type]
    return PredictorGraph(
        predictor.evaluate_rows(), population.evaluate_rows(), [x for group in effects for x in group]
    )
