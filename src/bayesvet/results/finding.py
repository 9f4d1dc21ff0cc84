"""The outcome of one check, as data from which its text is rendered."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from bayesvet.results.escaping import escape_control_characters
from bayesvet.results.remedy import Interface, Remedy, render_remedies

type Level = Literal["ok", "warn", "fail", "skipped"]


@dataclass(frozen=True)
class Finding:
    """The outcome of one check.

    Attributes:
        check: its identifier, such as `"rhat"` or `"ppc.variance"`.
        level: `"ok"`, `"warn"`, `"fail"` or `"skipped"`.
        value: the number that it rests on, or None.
        headline: one sentence that states what was found, and leads with the statistical term.
        evidence: the sentences that give the figures behind `headline`.
        subject: the parameters, columns or row labels concerned.
        remedies: the next steps, in order of preference.
        model_name: the model concerned, where findings of several models are listed together.
        interface: whether `advice` names Python arguments or command-line options.
    """

    check: str
    level: Level
    value: float | None
    headline: str
    remedies: Sequence[Remedy] = ()
    _: KW_ONLY
    evidence: str = ""
    subject: tuple[str, ...] = ()
    model_name: str | None = None
    interface: Interface = "python"

    def __post_init__(self) -> None:
        object.__setattr__(self, "remedies", tuple(self.remedies))  # A finding is hashable.

    @property
    def message(self) -> str:
        """The headline and the evidence."""
        prefix = "" if self.model_name is None else f"`{self.model_name}`: "
        return f"{prefix}{self.headline} {self.evidence}".rstrip()

    @property
    def advice(self) -> str:
        """The remedies, as sentences."""
        return render_remedies(self.remedies, self.interface)

    @property
    def text(self) -> str:
        """The message, then the advice."""
        return f"{self.message} {self.advice}".rstrip()

    def to_dict(self) -> dict[str, str | float | None]:
        """Return the fields that the JSON of a report holds."""
        return {name: getattr(self, name) for name in ("check", "level", "value", "message", "advice")}

    def __str__(self) -> str:
        return escape_control_characters(f"[{self.level}] {self.text}", multiline=False)
