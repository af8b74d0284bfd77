"""Writing a file so that a reader sees the old contents or the new, never a part."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    It has the same suffix, because image writers choose their format by it, and lies in the
    same folder, because a rename is atomic only within one file system. A file that is replaced
    hands on its permissions.
    """
    target = Path(path).resolve()  # through a symbolic link, as a plain write would go
    temporary = target.with_name(f".{token_hex(8)}{Path(path).suffix}")
    try:
        old = _replaced(target)
        temporary.touch(0o600 if old else 0o666, exist_ok=False)  # the old file may be private
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if old:
            _inherit(temporary, old)
        temporary.replace(target)
    except OSError as error:
        # Report the name that the caller knows. A full disk's error has none at all.
        if error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        if temporary.exists():
            temporary.unlink()


def _replaced(target: Path) -> os.stat_result | None:
    if not target.exists():
        return None
    if not (target.is_file() or target.is_dir()):  # a rename would remove the pipe or device
        raise OSError(errno.EINVAL, "Not a regular file")
    return target.stat()


def _inherit(path: Path, old: os.stat_result) -> None:
    """As far as allowed: only root may give a file away, and FAT has no modes."""
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
