"""The SIMD implementation of each mathematical function, by operation name."""

from collections.abc import Callable

from bayesvet.compiler import elementary_math, special_math
from bayesvet.compiler.ir import Vector

_NAMES_BY_MODULE = {
    elementary_math: "exp expm1 log log1p expit softplus logaddexp difference tanh floor power",
    special_math: "sin cos arctan lgamma digamma trigamma tetragamma log_ndtr",
}
FUNCTIONS: dict[str, Callable[..., Vector]] = {
    name: getattr(module, name) for module, names in _NAMES_BY_MODULE.items() for name in names.split()
}
