"""Writing files so that a failure leaves the earlier ones whole."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neurodnn.errors import NeuroDNNError

PathLike = str | os.PathLike[str]


def as_path(path: object) -> Path:
    """A path that a caller gave, with any ~ expanded."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise NeuroDNNError(f"{path!r:.60} is not a path. Give the name of a file or folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on odd names)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` if the block succeeds."""
    scratch = path.parent / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        with writing(path):
            if path.exists() and not path.is_file():
                raise NeuroDNNError(f"{path} is a folder or a device, and not a file. Choose another name.")
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's refusals: a full disk, no permission, a file where a folder should be."""
    try:
        yield
    except OSError as error:
        cause = "a file stands where its folder should be" if type(error) is FileExistsError else error.strerror
        raise NeuroDNNError(f"Cannot write {path}: {cause or error}. Choose another place.") from error


def claim_folder(folder: Path, names: Iterable[str]) -> None:
    """Reserve `names` in `folder` for writing, refusing any that exists and was not written by NeuroDNN."""
    claims, wanted = folder / ".neurodnn", set(names)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        ours = set(claims.read_text("utf-8", "replace").splitlines()) if claims.is_file() else set()
    if taken := sorted(name for name in wanted - ours if os.path.lexists(folder / name)):
        raise NeuroDNNError(
            f"{folder} already holds {', '.join(taken)}, which NeuroDNN did not write. Choose another folder."
        )
    with replacing(claims) as scratch:
        scratch.write_text("\n".join(sorted(ours | wanted)), encoding="utf-8")
