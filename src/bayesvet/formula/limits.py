"""The limits on formulas and design matrices. Each is checked before the work that it bounds is done."""

from bayesvet.errors import LimitError

MAX_CHARACTERS = 100_000
MAX_NESTING_DEPTH = 30
MAX_TERMS = 5_000
MAX_EXPANSION_STEPS = 200_000
MAX_INTERACTION_ORDER = 8
MAX_GROUP_TERMS = 100
MAX_VARYING_EFFECTS = 30
MAX_CATEGORIES = 50
MAX_BASIS_COLUMNS = 200
MAX_GP_FUNCTIONS = 500
MAX_SMOOTH_COLUMNS = 2_000
MAX_SMOOTH_CELLS = 100_000_000
MAX_DESIGN_COLUMNS = 5_000
MAX_DESIGN_CELLS = 250_000_000


def check_limit(count: int, limit: int, quantity: str, remedy: str) -> None:
    """Raise `LimitError` if `count`, the number of `quantity`, exceeds `limit`."""
    if count > limit:
        raise LimitError(f"The formula has {count:,} {quantity}, and the limit is {limit:,}. {remedy}")
