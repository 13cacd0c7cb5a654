"""Paths as people type them, and files that are written whole or not at all."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from torch import Tensor

AnyPath = str | os.PathLike[str]


def as_path(path: AnyPath) -> Path:
    return Path(os.path.expanduser(path))


def check_target(path: AnyPath, target: Path) -> None:
    """A rename would replace what a plain write refuses to touch."""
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
def replacing(path: AnyPath, *, follow_link: bool = True) -> Iterator[Path]:
    """A file to write, which becomes `path` only once it is whole and on disk.

    Without `follow_link` a link is itself replaced, and what it points to is left alone.
    """
    target = Path(os.path.realpath(as_path(path))) if follow_link else as_path(path)
    check_target(path, target)
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        draft.touch()
        try:
            # What a plain write would leave. Only its owner can read what safetensors makes.
            is_file = target.exists() and not target.is_symlink()
            mode = (target if is_file else draft).stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def write_tensors(draft: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file({name: x.contiguous() for name, x in tensors.items()}, draft, metadata)
    except SafetensorError as error:  # Such as a full disk. `replacing` adds the user's path.
        raise OSError(errno.EIO, str(error)) from None


def check_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its version must be a whole number from 1, got {version!r}")
    if version > newest:
        raise ValueError(
            f"it has format version {version}, and this fastexit reads up to {newest}: "
            "upgrade fastexit"
        )
