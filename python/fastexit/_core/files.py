"""Path arguments, and atomic writes: a temporary file is renamed over the target."""

import errno
import os
import shutil
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

AnyPath = str | os.PathLike[str]


def as_path(path: AnyPath) -> Path:
    return Path(os.path.expanduser(path))


def check_target(path: AnyPath, target: Path) -> None:
    """Raises where a plain write would fail, since a rename would replace the target anyway."""
    if target.is_symlink():
        return
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists():
        if not target.is_file():
            raise OSError(f"cannot write {path}: it is not a regular file")
        # The mode too, since root has access to everything.
        if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
            raise PermissionError(f"cannot write {path}: it is read-only")


@contextmanager
def reported_as(path: AnyPath) -> Iterator[None]:
    """Makes an `OSError` name the user's path in place of the temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A lock file, so that a writer can safely delete temporary files that others left behind.

    The system frees the lock of a killed process, and the next holder removes its file.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:  # Some cluster file systems have no locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            try:
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # The last holder removed it while we waited.
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def remove_temporaries(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def writing_durably(temporary: Path, target: Path) -> Iterator[Path]:
    """Once written, `temporary` is on disk, with the mode that a plain write of `target` leaves."""
    temporary.touch()
    # safetensors would leave a file that only its owner can read.
    mode = (target if target.exists() and not target.is_symlink() else temporary).stat().st_mode
    yield temporary
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())
    temporary.chmod(mode)


@contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on disk."""
    target = Path(os.path.realpath(as_path(path)))
    check_target(path, target)
    # A folder, since safetensors makes a temporary file of its own beside the one it is given.
    temporaries = target.with_name(f".{zlib.crc32(os.fsencode(target.name)):08x}.tmp")
    with reported_as(path), locked(temporaries.with_suffix(".lock")):
        remove_temporaries(temporaries)
        try:
            temporaries.mkdir()
            with writing_durably(temporaries / target.name, target) as temporary:
                yield temporary
            temporary.replace(target)
        finally:
            remove_temporaries(temporaries)


def write_tensors(temporary: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, temporary, metadata)
    except SafetensorError as error:  # Such as a full disk. `reported_as` adds the user's path.
        raise OSError(errno.EIO, str(error)) from None


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its version must be a whole number from 1, got {version!r}")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, and this fastexit reads up to {newest}: "
            "upgrade fastexit"
        )
