"""Writing files so that a failure leaves the earlier ones whole."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neurodnn.errors import NeuroDNNError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` if the block succeeds."""
    scratch = path.parent / f".{uuid.uuid4().hex}{path.suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise NeuroDNNError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def claim_folder(folder: Path, names: Iterable[str]) -> None:
    """Reserve `names` in `folder` for writing, refusing any that exists and was not written by NeuroDNN."""
    ledger = folder / ".neurodnn"
    ours = set(ledger.read_text(encoding="utf-8").splitlines()) if ledger.is_file() else set()
    wanted = set(names)
    if taken := sorted(name for name in wanted - ours if (folder / name).exists()):
        raise NeuroDNNError(
            f"{folder} already holds {', '.join(taken)}, which NeuroDNN did not write. Choose another folder."
        )
    with replacing(ledger) as scratch:
        scratch.write_text("\n".join(sorted(ours | wanted)), encoding="utf-8")
