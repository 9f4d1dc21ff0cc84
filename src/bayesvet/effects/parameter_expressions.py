"""Arithmetic in the parameters of a fit, written as text.

Names such as `sd(Intercept|g)` and `a:b` contain the formula grammar's operators, so a first pass puts the longest
name at each position between backticks. The formula parser then reads the text, and nothing is run as Python.
"""

import difflib
import re
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import permutations

import numpy as np
from scipy import special

from bayesvet.errors import DataError, FormulaError, LimitError, OptionError
from bayesvet.fits.fit import Fit
from bayesvet.formula.functions import ROW_WISE_FUNCTIONS, SYNONYMS
from bayesvet.formula.limits import MAX_NESTING_DEPTH
from bayesvet.formula.parsing.syntax import (
    BACKTICK_ADVICE,
    Call,
    Chain,
    Expression,
    Literal,
    Name,
    Negation,
    parse_expression,
)
from bayesvet.results.formatting import format_list

MAX_HYPOTHESIS_CHARACTERS = 2_000

_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
_FUNCTIONS: dict[str, tuple[Callable[..., np.ndarray], int]] = {
    **{name: entry for name, entry in ROW_WISE_FUNCTIONS.items() if name != "where"},
    **dict.fromkeys(["expit", "inv_logit", "plogis"], (special.expit, 1)),
    "pnorm": (special.ndtr, 1),
    "qnorm": (special.ndtri, 1),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
}
_NUMBER = re.compile(r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.])")
_TOKEN = re.compile(r"`[^`]+`|[\w.]+|[<>=!]=|.", re.DOTALL)
_FACTOR_CALL = re.compile(r"\b(?:C|factor|as\.factor)\(([^,()]+)(?:,[^()]*)?\)(?=\[)")
_INTERACTION_COLON = re.compile(r":(?![^\[(]*[\])])")  # outside brackets
_MAX_REORDERED_FACTOR_COUNT = 4
_OPERATOR_SYNONYMS = {"=": "==", "and": "&", "or": "|"}
_WORD_CHARACTER = re.compile(r"[\w.]")


def _remove_spaces(text: str) -> str:
    return "".join(text.split())


def _list_coefficient_variants(name: str, compact_text: str) -> Iterator[str]:
    """Yield the coefficient `name` with and without `C()`, in each order of its factors, if they are in the text."""
    for spelling in dict.fromkeys([name, _FACTOR_CALL.sub(r"\1", name)]):
        factors = _INTERACTION_COLON.split(spelling)
        if all(_remove_spaces(factor) in compact_text for factor in factors):
            orders = permutations(factors) if len(factors) <= _MAX_REORDERED_FACTOR_COUNT else [factors]
            yield from map(":".join, orders)


class ParameterExpression:
    """The syntax tree `root` of `text`, whose names are scalar elements of the variables of `fit`."""

    def __init__(self, fit: Fit, text: str) -> None:
        if len(text) > MAX_HYPOTHESIS_CHARACTERS:
            raise LimitError(
                f"The hypothesis has {len(text):,} characters, and the limit is {MAX_HYPOTHESIS_CHARACTERS:,}. "
                "Compute the quantity from the draws, and pass it to bv.summary."
            )
        self._fit = fit
        self._draws: dict[str, np.ndarray] = {}  # by name between backticks
        self._element_indices: dict[str, dict[str, int]] = {}
        self._spellings = self._list_spellings(_remove_spaces(text))
        try:
            self.root = parse_expression("".join(self._quote_names(text)))
        except LimitError:
            raise LimitError(
                f"The hypothesis has over {MAX_NESTING_DEPTH} levels of nesting. Simplify it."
            ) from None
        except FormulaError as error:
            reason = error.message.replace(BACKTICK_ADVICE, "").replace("a column", "a parameter").rstrip()
            raise FormulaError(f"The hypothesis cannot be read. {reason}") from None

    def _list_spellings(self, compact_text: str) -> list[tuple[re.Pattern[str], str]]:
        """Return a pattern for each variable that may occur in `compact_text`. `g[b]` may stand for `g[T.b]`."""
        spellings = [(name, name) for name in self._fit.names if not _NUMBER.fullmatch(name)]
        spellings += [(name.replace("[T.", "["), name) for name, _ in spellings if "[T." in name]
        coefficients = {x.name for x in self._fit.model.metadata.coefficients} if self._fit.model else set()
        spellings += [
            (variant, name)
            for spelling, name in spellings
            if name in coefficients
            for variant in _list_coefficient_variants(spelling, compact_text)
        ]
        return [
            (re.compile(r"\s*".join(map(re.escape, key))), name)
            for spelling, name in spellings
            if (key := _remove_spaces(spelling)) and key in compact_text
        ]

    def _quote_names(self, text: str) -> Iterator[str]:
        position = 0
        while position < len(text):
            if match := self._match_name(text, position):
                end, draws = match
                key = text[position:end].replace("`", "'")
                self._draws[key] = draws
                token = f"`{key}`"
            else:
                end = (_NUMBER.match(text, position) or _TOKEN.match(text, position)).end()  # type: ignore[union-attr]
                token = _OPERATOR_SYNONYMS.get(text[position:end], text[position:end])
                if re.fullmatch(r"[\w.]+", token) and text[end : end + 1] in ("[", ":"):
                    raise self._build_name_error(re.split(r"[\s<>=]", text[position:])[0])
            yield token
            position = end

    def _match_name(self, text: str, start: int) -> tuple[int, np.ndarray] | None:
        """Return the end and the draws of the longest name at `start` in `text`, or None. An exact spelling wins."""
        candidates = []
        for pattern, name in self._spellings:
            if not (match := pattern.match(text, start)):
                continue
            following = text[match.end() : match.end() + 1]
            if following != "(" and not (
                _WORD_CHARACTER.match(following) and _WORD_CHARACTER.match(name[-1])
            ):
                candidates.append((match.end(), match[0] == name, name))
        if not candidates:
            return None
        end, _, name = max(candidates, key=lambda candidate: candidate[:2])
        values = self._fit[name]
        if values.ndim == 2:
            if text[end : end + 1] in ("[", ":"):
                raise self._build_name_error(re.split(r"[\s<>=]", text[start:])[0])
            return end, values
        if name not in self._element_indices:
            subscripts = [label[len(name) :] for label in self._fit.labels(name)]
            self._element_indices[name] = {
                spelling: index
                for convert in (_remove_spaces, str)
                for index, spelling in enumerate(map(convert, subscripts))
            }
        indices = self._element_indices[name]
        for bracket in re.finditer(r"\]", text[end:]):
            subscript = text[end : end + bracket.end()]
            if (index := indices.get(subscript, indices.get(_remove_spaces(subscript)))) is not None:
                return end + bracket.end(), values.reshape(*self._fit.shape, -1)[..., index]
        labels = format_list(self._fit.labels(name), "code", max_count=6, conjunction="or")
        raise OptionError(
            f"`{name}` has shape {values.shape[2:]}, so the hypothesis must name one of {labels}."
        )

    def _build_name_error(self, name: str) -> OptionError:
        names = self._fit.names
        similar = [x for x in names if x.startswith(name)] or difflib.get_close_matches(name, names)
        suggestion = f" Did you mean {format_list(similar, 'code', max_count=4, conjunction='or')}?" * bool(
            similar
        )
        return OptionError(
            f"The fit has no `{name}`; it has {format_list(names, 'code', max_count=20)}.{suggestion}"
        )

    def restore_names(self, source: str) -> str:
        """Return `source`, a part of the parsed text, without the backticks around its names."""
        return source.replace("`", "")

    def evaluate(self, node: Expression) -> np.ndarray:
        """Return the draws (chain, draw) of `node`. Raise an error if it has no parameter, or is NaN in a draw."""
        with np.errstate(all="ignore"):
            values = self._evaluate_node(node)
        source = self.restore_names(node.source)
        if not values.ndim:
            raise FormulaError(
                f"{source!r} has no parameter. A name that is a number goes between `backticks`."
            )
        if nan_count := np.isnan(values).sum():
            raise DataError(
                f"{source!r} is undefined in {nan_count:,} of {values.size:,} draws, as the log of a negative number "
                "is. State the hypothesis in a form that is defined for every draw."
            )
        return values

    def _evaluate_node(self, node: Expression) -> np.ndarray:
        match node:
            case Literal(value=float(value)):
                return np.asarray(value)
            case Name(name=name):
                return self._get_draws(name)
            case Negation(operand=operand):
                return -self._evaluate_node(operand)
            case Chain(operands=(first, *others), operators=operators) if operators[0] in _OPERATORS:
                return reduce(
                    lambda value, step: _OPERATORS[step[0]](value, self._evaluate_node(step[1])),
                    zip(operators, others, strict=True),
                    self._evaluate_node(first),
                )
            case Call(function=name, arguments=arguments, keywords=keywords):
                function, argument_count = _FUNCTIONS.get(SYNONYMS.get(name, name), (None, 0))
                if function is None:
                    error = self._build_name_error(self.restore_names(node.source))
                    raise OptionError(f"{error.message} The functions are {format_list(_FUNCTIONS)}.")
                if keywords or len(arguments) != argument_count:
                    raise FormulaError(f"{name}() takes {argument_count} unnamed arguments in a hypothesis.")
                return function(*map(self._evaluate_node, arguments))
        raise FormulaError(
            f"{self.restore_names(node.source)!r} is not arithmetic. Each side of a comparison may have parameters, "
            "numbers, functions and + - * / ^."
        )

    def _get_draws(self, name: str) -> np.ndarray:
        if name not in self._draws:  # The user has put it between backticks, or it is unknown.
            if name in self._fit.names and self._fit[name].ndim == 2:
                return self._fit[name].astype(float)
            end, draws = self._match_name(name, 0) or (0, np.asarray(np.pi))
            if end < len(name) and name != "pi":
                raise self._build_name_error(name)
            self._draws[name] = draws
        return self._draws[name].astype(float)
