"""Writing a file so that a reader sees the old contents or the new, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    It has the same suffix, because image writers choose their format by it, and lies in the
    same folder, because a rename is atomic only within one file system.
    """
    target = Path(path).resolve()  # through a symbolic link, as a plain write would go
    temporary = target.with_name(f".{token_hex(8)}{Path(path).suffix}")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        if error.filename == str(temporary):  # report the name that the caller knows
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        if temporary.exists():
            temporary.unlink()
