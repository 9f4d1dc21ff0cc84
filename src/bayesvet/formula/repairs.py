"""Whether a changed regression still answers the question that its author asked."""

from typing import Protocol

from bayesvet.errors import OptionError
from bayesvet.formula.priors import ResolvedPrior
from bayesvet.formula.specification import RegressionSpec
from bayesvet.models.metadata import ModelMetadata
from bayesvet.models.surface import Estimand, SurfaceProvider
from bayesvet.results.formatting import format_list


class _Regression(Protocol):
    spec: RegressionSpec

    @property
    def priors(self) -> dict[str, ResolvedPrior]: ...
    @property
    def metadata(self) -> ModelMetadata: ...


def validate_same_question(old: _Regression, new: _Regression) -> None:
    """Raise `OptionError` if `new` lacks a prior that the user set in `old`, or has other predictors."""
    new_priors = new.priors
    lost = [
        name
        for name, entry in old.priors.items()
        if entry.from_user and (name not in new_priors or repr(new_priors[name].prior) != repr(entry.prior))
    ]
    lost += [name for name in old.spec.parameter_priors if name not in new.spec.parameter_priors]
    if lost:
        raise OptionError(f"It would discard your prior for {format_list(lost, 'code', max_count=4)}.")
    old_names, new_names = _list_predictors(old), _list_predictors(new)
    if dropped := sorted(old_names - new_names):  # A `.` leaves out the columns of group terms and of `ar`.
        raise OptionError(f"It would drop the predictor {format_list(dropped, 'code')}.")
    if added := sorted(new_names - old_names):
        raise OptionError(
            f"It would add {format_list(added, 'code')} as a predictor, which changes the question."
        )


def _list_predictors(model: _Regression) -> set[str]:
    """Return the columns that can have an effect. Grouping factors and the times of `ar` are not among them."""
    assert isinstance(model.metadata, SurfaceProvider)
    return set(model.metadata.create_surface(Estimand()).predictor_names)
