"""`bv.model`: a Python function and its data make a model."""

import copy
import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from bayesvet.errors import ModelError
from bayesvet.models.model import Draws, Model
from bayesvet.models.new_data import copy_arguments
from bayesvet.models.statements import is_tracing
from bayesvet.models.tracing import trace_model
from bayesvet.validation import get_signature


class FunctionModel(Model):
    """The model of a function, which predicts for new data by calling that function again."""

    def predict(
        self, draws: Draws, new_data: object, *, mean: bool, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        from bayesvet.models.prediction import build_prediction_model
        from bayesvet.models.simulation import simulate_responses

        model = self if new_data is None else build_prediction_model(self, draws, new_data)
        return simulate_responses(model, draws, mean=mean, rng=rng)


def model[**P](function: Callable[P, object]) -> Callable[P, Model]:
    """Decorate a model function: a `function` of the data that calls `bv.param` and `bv.observe`.

    Calling the result with data returns a `Model`. Inside another model function, it adds its statements to that
    model, and returns what `function` returns.
    """
    if not callable(function):
        raise ModelError(
            f"bv.model needs a function, not a {type(function).__name__}; write @bv.model above a `def`."
        )

    @functools.wraps(function)
    def bind_arguments(*args: P.args, **kwargs: P.kwargs) -> Model:
        if is_tracing():
            return cast("Model", function(*args, **kwargs))
        try:
            arguments = get_signature(function).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ModelError(f"Invalid arguments for `{function.__name__}`: {error}.") from None
        snapshot = copy_arguments(arguments)  # Prediction needs these values, whatever is mutated later.
        traced = trace_model(FunctionModel(function.__name__, bind_arguments, arguments))
        return copy.replace(traced, arguments=snapshot)

    bind_arguments.model_function = function  # type: ignore[attr-defined]
    return bind_arguments
