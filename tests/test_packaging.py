import json
import os
import shutil
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import pytest

from neurodnn.errors import ConversionWarning

ROOT = Path(__file__).parents[1]
FOLDERS = ("neurodnn", "converters", "hardware")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel, and the files that it should hold."""
    source = tmp_path_factory.mktemp("wheel") / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {
        f"neurodnn/{path.relative_to(source).as_posix().removeprefix('neurodnn/')}"
        for path in source.rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    return next(source.parent.glob("*.whl")), wanted


def test_the_wheel_holds_every_file_of_the_package(built):
    wheel, wanted = built
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == wanted


def test_the_installed_wheel_runs_where_no_cache_can_be_written(built, tmp_path):
    site = tmp_path / "site"
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target", site, built[0]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    # A file in each folder's place stops even root, which permissions would not.
    for blocked in (tmp_path / "home", *(path.with_name("__pycache__") for path in site.rglob("__init__.py"))):
        blocked.touch()
    (template := site / "neurodnn" / "report" / "page.html").write_text(f"{template.read_text()}from the wheel")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_CACHE", "XDG_"))}
    small = "--set", "model.kind=mlp", "--set", "train.epochs=3", "--set", "hardware.epochs=1"
    done = subprocess.run(
        [site / "bin" / "neurodnn", "run", *small, "--json"],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(site), "HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["accuracy"] > 0.9
    assert "from the wheel" in (tmp_path / figures["report"]).read_text()


@pytest.mark.parametrize(("kind", "module"), [(RuntimeWarning, "neurodnn.ir.coding"), (ConversionWarning, "a_caller")])
def test_our_warnings_fail_tests(kind, module):
    with pytest.raises(kind):
        warnings.warn_explicit("a warning", kind, "file.py", 1, module)
