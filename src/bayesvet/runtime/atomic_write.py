"""Atomic file replacement: a failure or an interruption leaves the earlier file unchanged."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bayesvet.errors import DataError

_CAPACITY_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def open_atomic_path(path: str | os.PathLike[str], description: str) -> Iterator[Path]:
    """Yield a temporary path to write to, then rename it to `path`. An earlier file's permissions are kept.

    Any OSError becomes a DataError, in which `description` names the content.
    """

    def build_error(reason: object, remedy: str = "Choose another path.") -> DataError:
        return DataError(f"Cannot write {str(path)!r}, so {description} cannot be saved: {reason}. {remedy}")

    try:
        target = Path(path).expanduser().resolve()
        mode = target.stat().st_mode if target.exists() else None
    except (OSError, RuntimeError, ValueError) as error:  # An unknown ~user, or a null character.
        raise build_error(str(error).rstrip(".")) from None
    if mode is not None and not stat.S_ISREG(mode):
        raise build_error(os.strerror(errno.EISDIR) if stat.S_ISDIR(mode) else "it is not a regular file")
    temporary_path = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if mode is not None:
            temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if mode is not None:
            with suppress(OSError):  # Some file systems have no permissions.
                temporary_path.chmod(stat.S_IMODE(mode))
        temporary_path.replace(target)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        if error.errno in _CAPACITY_ERRORS:
            raise build_error(reason, "Free disk space or raise the limit, or choose another path.") from None
        raise build_error(reason) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()
