"""What a family declares: its type of response, links, auxiliary parameters, modifiers and distribution."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from bayesvet.distributions import Distribution
from bayesvet.errors import OptionError
from bayesvet.formula.families.auxiliary import AuxiliaryParameter
from bayesvet.formula.families.links import LINKS, Link
from bayesvet.formula.response.base import ResponseModifier, ResponseType
from bayesvet.graph.node import Node


@dataclass(frozen=True)
class Family:
    """The distribution of the response, given its linear predictor.

    Attributes:
        link_arguments: for a link, the argument of `build_distribution` that takes the linear predictor as it is,
            such as `logit=`. The first is the default link. Others that suit its domain are converted to that.
        build_distribution: takes that argument, the auxiliary parameters and any from modifiers or terms, by name.
        modifiers: the family-specific modifiers that it accepts, each with its default.
        robust_family: the family that adds heavier tails or overdispersion, and keeps the coefficients' meaning.
        is_least_squares: whether the sd of the response bounds every effect, however outlying a predictor is.
        can_separate: whether separation makes the posterior under flat priors improper.
        detect_point_mass: marks the values that say nothing about the mean, such as the zeros of a hurdle.
    """

    name: str
    response_type: ResponseType
    link_arguments: Mapping[str, str]
    build_distribution: Callable[..., Distribution]
    auxiliaries: tuple[AuxiliaryParameter, ...] = ()
    _: KW_ONLY
    modifiers: Mapping[str, ResponseModifier] = field(default_factory=dict)
    robust_family: str | None = None
    is_least_squares: bool = False
    can_separate: bool = False
    detect_point_mass: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def default_link(self) -> Link:
        return LINKS[next(iter(self.link_arguments))]

    def list_links(self) -> list[str]:
        """Return the names of the links that the family accepts, starting with the default."""
        is_convertible = self.response_type.has_mean_link and not self.response_type.link_suffix
        domain = self.default_link.domain if is_convertible else None
        convertible = [name for name, link in LINKS.items() if domain in (link.domain, *link.other_domains)]
        return list(dict.fromkeys([*self.link_arguments, *convertible]))

    def find_link(self, name: str | None) -> Link:
        if name is None:
            return self.default_link
        if (key := str(name).strip().lower()) not in (names := self.list_links()):
            raise OptionError(f"The {self.name} family has no link {name!r}. Choose from {', '.join(names)}.")
        return LINKS[key]

    def normalise_link(self, name: str | None) -> str | None:
        """Return the link `name` as a specification stores it: None for the default."""
        link = self.find_link(name)
        return None if link is self.default_link else link.name

    def describe_link(self, name: str | None) -> str:
        """Return the scale of the linear predictor under the link `name`, such as "identity of log"."""
        return self.find_link(name).name + self.response_type.link_suffix

    def get_mean_argument(self, predictor: Node, link: Link) -> dict[str, Node]:
        """Return the argument of `build_distribution` that the linear `predictor` sets under `link`."""
        target = link if link.name in self.link_arguments else self.default_link
        return {self.link_arguments[target.name]: link.convert_predictor(predictor, target)}
