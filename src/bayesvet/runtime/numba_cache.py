"""Numba compilation of this package's loops, and their cache on disk.

This module uses Numba's internals, so pyproject.toml admits only a minor release that passes tests/runtime.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event, serialize, sigutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from bayesvet import __version__
from bayesvet.runtime.forks import hold_across_forks

hold_across_forks(global_compiler_lock._lock)

_uncached_modules: set[str] = set()  # Those that have no writable cache directory.


@cache
def _hash_sources(module: str) -> str:
    """Hash the release, the source of `module`, and that of each module whose compiled functions it imports."""
    namespace = vars(sys.modules[module])
    defining_modules = {
        getattr(value, "__module__", "")
        for value in namespace.values()
        if type(value).__module__.startswith("numba")
    }
    dependency_hashes = [
        _hash_sources(name) for name in sorted(defining_modules - {module}) if name.startswith("bayesvet.")
    ]
    return hashlib.sha256(
        repr([__version__, Path(namespace["__file__"]).read_bytes(), dependency_hashes]).encode()
    ).hexdigest()


@cache
def _print_notice(message: str) -> None:
    """Print `message` to standard error, once per process. A failure to print does not stop the fit."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(message, file=sys.stderr, flush=True)


class _ChecksummedEntry(caching.CompileResultCacheImpl):
    """Stores machine code with its SHA-256. Damaged code would otherwise crash, or compute wrong numbers."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(result))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("The cache entry does not match its checksum.")
        return super().rebuild(target_context, pickle.loads(payload))


class _FaultTolerantCache(caching.FunctionCache):
    """A cache that cannot fail a fit: an unreadable entry is a miss, and compiling then replaces it."""

    _impl_class = _ChecksummedEntry

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Numba watches only a function's own file, so it would run outdated code inlined from other files."""
        return super()._index_key(sig, codegen), _hash_sources(self._py_func.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load cached code with only Numba's runtime. The base class would import all of its compiler, and SciPy."""
        try:
            rtsys.initialize(target_context)
            result = self._load_overload(sig, target_context)
        except Exception:  # Unpickling damaged bytes can raise any exception.
            return None
        # A damaged index, or two processes that write it at once, can name the file of another signature.
        argument_types, _ = sigutils.normalize_signature(sig)
        return result if result is not None and result.signature.args == tuple(argument_types) else None

    def save_overload(self, sig: Any, result: Any) -> None:
        with suppress(Exception):
            return super().save_overload(sig, result)
        try:
            self.flush()  # Saving reads the index first, so replace a damaged one.
            super().save_overload(sig, result)
        except Exception as error:
            reason = error.strerror if isinstance(error, OSError) else type(error).__name__
            _print_notice(
                f"bayesvet cannot save its compiled code ({reason}), so the next run compiles it again. "
                "Free disk space, or set NUMBA_CACHE_DIR to a writable directory."
            )


def native(signature: Any = None, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit` with the GIL released, NumPy's division by zero, and a disk cache.

    The function cannot allocate arrays: pass them in. That avoids reference counting, and imports when it is loaded.
    Numba keeps the code in NUMBA_CACHE_DIR, beside the source, or in the user's cache directory: the first that it
    can write to. If there is none, each process compiles it again.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        flags: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
        dispatcher: Any = numba.njit(**flags, **options)(function)
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return dispatcher
        try:
            dispatcher._cache = _FaultTolerantCache(function)
        except OSError, RuntimeError:
            _uncached_modules.add(function.__module__)
        if signature is not None:
            dispatcher.compile(signature)
            dispatcher.disable_compile()
        return dispatcher

    return decorate


class _FirstRunNotice(event.Listener):
    """Prints one notice of the delay. Numba announces a compilation only after it has missed its cache."""

    def on_start(self, compile_event: Any) -> None:
        module = compile_event.data["dispatcher"].py_func.__module__ or ""
        if module.startswith("bayesvet.inference."):
            consequence = (
                "No directory can keep the result, so every run does this: set NUMBA_CACHE_DIR to a writable one."
                if module in _uncached_modules
                else "Later runs reuse it."
            )
            _print_notice(
                f"bayesvet is compiling its sampler for this machine, which takes some seconds. {consequence}"
            )

    def on_end(self, compile_event: Any) -> None:
        """Required by `Listener`; the end of a compilation is not announced."""


event.register("numba:compile", _FirstRunNotice())
