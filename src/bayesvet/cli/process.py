"""Runs the command as a process whose standard streams may fail, or may be unable to encode its output."""

import codecs
import gc
import io
import sys
from collections.abc import Buffer
from typing import Any, NoReturn

from bayesvet.cli.commands import EXIT_BAD_INPUT, EXIT_INTERRUPTED, run_command

_ASCII_SUBSTITUTES = {"≥": ">=", "≤": "<=", "±": "+/-", "−": "-", "…": "...", "×": "x"}


class _OutputGuard(io.RawIOBase):
    """Forwards writes to `raw`. It records the first failure in `error` and discards the output that follows.

    The command then continues, so `bayesvet check --report report.html | head` still writes its report.
    """

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.error: OSError | None = None

    def write(self, data: Buffer) -> int | None:
        if self.error is None:
            try:
                return self._raw.write(data)
            except OSError as error:
                self.error = error
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._raw.isatty()

    def fileno(self) -> int:
        return self._raw.fileno()


def _guard_stream(stream: Any) -> tuple[Any, _OutputGuard | None]:
    """Return a text stream that writes to the file of `stream` through a guard, and the guard.

    A stream that is absent, or that the caller has replaced, is returned as it is.
    """
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__):
        return stream, None
    is_buffered = isinstance(stream.buffer, io.BufferedWriter)
    guard = _OutputGuard(stream.buffer.raw if is_buffered else stream.buffer)
    return io.TextIOWrapper(io.BufferedWriter(guard), stream.encoding, "bayesvet", line_buffering=True), guard


def _substitute_characters(error: UnicodeError) -> tuple[str, int]:
    """Replace the characters that a stream cannot encode by ASCII equivalents, or else by escape sequences."""
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(
        _ASCII_SUBSTITUTES.get(character, ascii(character)[1:-1]) for character in characters
    ), error.end


def main() -> NoReturn:
    """Run the command in `sys.argv`. Exit with status 2 if its standard output could not be written."""
    codecs.register_error("bayesvet", _substitute_characters)
    sys.stdout, guard = _guard_stream(sys.stdout)
    sys.stderr, _ = _guard_stream(sys.stderr)
    status = run_command(sys.argv[1:])
    if guard is not None and status not in (EXIT_BAD_INPUT, EXIT_INTERRUPTED):
        sys.stdout.flush()
        if guard.error is not None:
            reason = guard.error.strerror
            print(
                f"Error: Cannot write to standard output: {reason}. The output is incomplete.",
                file=sys.stderr,
            )
            status = EXIT_BAD_INPUT
    gc.freeze()  # The interpreter then skips its final garbage collection.
    sys.exit(status)
