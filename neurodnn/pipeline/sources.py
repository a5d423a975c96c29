"""Making a model from the user's own Python file."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from traceback import extract_tb
from zlib import crc32

from torch import nn

from neurodnn.errors import NeuroDNNError
from neurodnn.files import as_path
from neurodnn.pipeline.recipe import split_spec


def locate(spec: str) -> tuple[Path, str]:
    """A spec's file or folder, and the name after a file."""
    location, name = split_spec(spec)
    path = as_path(location)
    if not path.is_dir() and path.suffix != ".py":
        raise NeuroDNNError(
            f"{spec} is not a model. Give file.py:ClassOrFactory, with any weights file after --weights, "
            "an .onnx, .nir or NetX file, timm:NAME, or a folder that `neurodnn train` wrote."
        )
    return path, name


def instantiate(path: Path, name: str) -> nn.Module:
    """Run the file and call its class or factory `name`. A model that the file has already made serves too."""
    if not path.is_file():
        raise NeuroDNNError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    spec = spec_from_file_location(f"{path.stem}_{crc32(bytes(path)):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    with _running(path):
        spec.loader.exec_module(module)
        factory = getattr(module, name, None)
        if not callable(factory):
            own = [k for k, v in vars(module).items() if callable(v) and getattr(v, "__module__", "") == spec.name]
            raise NeuroDNNError(
                f"{path} has no class or function {name!r}. Write {path.name}:NAME, with one of: {', '.join(own)}."
            )
        model = factory if isinstance(factory, nn.Module) else factory()
    if not isinstance(model, nn.Module):
        raise NeuroDNNError(f"{name} in {path} gave a {type(model).__name__}. Return a torch.nn.Module.")
    return model


def stamp(path: Path) -> str:
    """What tells this very file, untouched, from any copy. Nobody who sends a folder can know it or set it."""
    status = path.stat()
    return f"{status.st_ino}-{status.st_ctime_ns}"


@contextmanager
def _running(path: Path) -> Iterator[None]:
    """Let the file import its siblings, and report its failures with their line."""
    sys.path.insert(0, str(path.parent))
    try:
        yield
    except NeuroDNNError:
        raise
    except (Exception, SystemExit) as error:
        lines = [f", line {frame.lineno}" for frame in extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise NeuroDNNError(
            f"Cannot make the model from {path}{lines[-1] if lines else ''}: {type(error).__name__}: {error}. "
            "Name a class or function that takes no arguments, in a file that can be imported."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
