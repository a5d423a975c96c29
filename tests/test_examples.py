import os
import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_command_line_example_passes_its_gates(lava, tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [EXAMPLES / "convert.sh"], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "mismatches  0\n" in done.stdout


def test_the_research_example_is_exact_in_lava(lava, capsys):
    assert runpy.run_path(str(EXAMPLES / "recurrent_digits.py"))["main"]() == 0
    assert float(capsys.readouterr().out.partition("integer accuracy")[2].partition("%")[0]) > 90


def test_the_deployment_example_passes_its_gates(lava, tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "deploy.py"))["main"](tmp_path, ["lava"])
    assert "lava: 0 mismatches" in capsys.readouterr().out
