"""The tasks of effects.py in Bambi's `interpret`."""

import bambi as bmb

_fits = {}


def warm_up():
    """Bambi needs no warm-up beyond the fit that precedes each model's tasks."""


def prepare_effect(question, table, formula, family, factor, number, seed):
    if formula not in _fits:
        family = {"normal": "gaussian"}.get(family, family)
        model = bmb.Model(formula.replace("^", "**"), table, family)
        _fits[formula] = (
            model,
            model.fit(inference_method="nutpie", chains=4, random_seed=1, progressbar=False),
        )
    model, tree = _fits[formula]
    options = {"use_hdi": False, "prob": 0.95}

    def run():
        if question == "contrast":
            result = bmb.interpret.comparisons(model, tree, factor, average_by="all", **options)
        elif question == "slope":
            result = bmb.interpret.slopes(model, tree, number, average_by="all", **options)
        else:
            result = bmb.interpret.predictions(model, tree, average_by=factor, **options)
        return float(result.summary["estimate"].iloc[0])

    return run
