"""The data of a fit. Readers and writers of files depend on this module, and `Fit` depends on them."""

import math
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bayesvet.errors import InferenceError, ModelError, OptionError
from bayesvet.fits.state import State
from bayesvet.models.model import Model
from bayesvet.results.finding import Finding
from bayesvet.results.remedy import Advice
from bayesvet.validation import validate_types

APPROXIMATE_METHODS = ("advi", "laplace")
FORMAT_VERSION = 3  # of saved fits
VERIFIED_DRAW_COUNT = 4  # A model is verified against a saved fit at the first draws of the first chain.
ATTACH_MODEL = Advice(
    "Load the fit with bv.load(source, model=...).",
    "Attach the model in Python, with bv.load(source, model=...).",
)

type Groups = dict[str, dict[str, np.ndarray]]  # by ArviZ group name, then by variable name


@dataclass
class Run:
    """How a fit was made, in JSON-serialisable data.

    `options` are the arguments that reproduce it, with `method` and `seed`. `tuned` holds the values that the method
    selected, and `notes` describes them. `findings` are the method's verdicts on its result.
    """

    method: str = "unknown"
    seed: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    tuned: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    complete: bool = True
    seconds: float | None = None

    def __repr__(self) -> str:
        """Truncate long lists in `tuned`, such as a centring with one value for each level."""
        truncate = reprlib.Repr(maxdict=100, maxstring=100, maxother=100).repr
        fields = (f"{name}={truncate(x) if name == 'tuned' else repr(x)}" for name, x in vars(self).items())
        return f"Run({', '.join(fields)})"


@dataclass(frozen=True, eq=False)
class Provenance:
    """What a fit retains from the file or DataTree, written by bayesvet, from which it was loaded.

    Attributes:
        log_likelihood_totals: by observed variable, at the first `VERIFIED_DRAW_COUNT` draws.
        row_positions: by dimension, the rows' indices in their table, if the coordinate holds the table's labels.
        regression: the description of a regression, in the current format.
        has_weights: whether the weights were recorded, so that a variable without stored weights had none.
    """

    format_version: int
    log_likelihood_totals: dict[str, list[float]]
    row_positions: dict[str, np.ndarray]
    regression: dict[str, Any] | None
    has_weights: bool

    @property
    def has_default_priors(self) -> bool:
        """Whether `regression` records its default priors too."""
        return self.format_version > 1


@dataclass(eq=False, repr=False)
class FitRecord:
    """Posterior draws and their context.

    Attributes:
        draws: parameters and derived quantities, (chain, draw, ...). Summaries omit names that begin with `_`.
        stats: the sampler's statistics, (chain, draw), under ArviZ's names.
        groups: for a fit without a model, the arrays that a model would compute. Read them through `get_source`.
        state: the final state of the chains, from which a fit is extended and refits start.
        cache: memoised results of checks that depend only on the draws and the model. It is never saved.
        top_level_names: the entries of `groups["log_prior"]` that are top-level priors, or None if that is unknown.
        levels: for each categorical observed variable, the labels of its values 0, 1, ...
        temper: the power of the likelihood in the posterior that was sampled.
        unadjusted_draws: with survey weights, `draws` as they were sampled, before their covariance was adjusted.
    """

    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    model: Model | None = None
    run: Run = field(default_factory=Run)
    dims: dict[str, tuple[str, ...]] = field(default_factory=dict)
    coords: dict[str, np.ndarray] = field(default_factory=dict)
    groups: Groups = field(default_factory=dict)
    state: State | None = None
    cache: dict[str, Any] = field(default_factory=dict)
    top_level_names: tuple[str, ...] | None = None
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    temper: float = 1.0
    provenance: Provenance | None = None
    unadjusted_draws: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model is not None:
            self.attach_model(self.model)

    def attach_model(self, model: Model) -> None:
        """Set `model`, and the fields that it determines."""
        self.model, self.temper = model, model.temper
        self.levels = {name: observed.levels for name, observed in model.observed.items() if observed.levels}

    def __getitem__(self, name: str) -> np.ndarray:
        validate_types(name=name)
        if name not in self.draws:
            raise OptionError(f"The fit has no `{name}`; it has {', '.join(self.names[:30])}.")
        return self.draws[name]

    def __contains__(self, name: object) -> bool:
        return name in self.draws

    @property
    def names(self) -> list[str]:
        return [name for name in self.draws if not name.startswith("_")]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""
        return next(iter(self.draws.values())).shape[:2]

    @property
    def approximate(self) -> bool:
        """Whether the draws are independent draws from an approximation, rather than Markov chains."""
        return self.run.method in APPROXIMATE_METHODS

    def labels(self, name: str, elements: Iterable[int] | None = None) -> list[str]:
        """Return labels such as `theta[0]` or `theta[Choate]` for the flat indices `elements` (default: all)."""
        shape = self[name].shape[2:]
        dims = self.dims.get(name, ("",) * len(shape))
        axes = [self.coords.get(dim, range(length)) for dim, length in zip(dims, shape, strict=True)]
        indices = np.ndindex(*shape) if elements is None else (np.unravel_index(i, shape) for i in elements)
        subscripts = (", ".join(str(x[i]) for x, i in zip(axes, index, strict=True)) for index in indices)
        return [f"{name}[{subscript}]" if shape else name for subscript in subscripts]

    def require_model(self, purpose: str) -> Model:
        """Return the model. If there is none, raise a `ModelError` that begins with `purpose`."""
        if self.model is None:
            raise ModelError(f"{purpose} needs the model, and this fit has none.", ATTACH_MODEL)
        return self.model

    @cached_property
    def parameter_draws(self) -> dict[str, np.ndarray]:
        """The model's parameters as (draw, ...), with the chains concatenated, as `bayesvet.models` takes them."""
        model = self.require_model("This")
        values = model.join_named_elements(self.draws)
        for name, value in model.split_named_elements(values).items():
            if nan_count := np.isnan(value).any(axis=tuple(range(2, value.ndim))).sum():
                raise InferenceError(
                    f"`{name}` is NaN in {nan_count:,} of the draws, so the model cannot be evaluated at them; "
                    "fit again."
                )
        return {name: x.reshape(math.prod(self.shape), *x.shape[2:]) for name, x in values.items()}
