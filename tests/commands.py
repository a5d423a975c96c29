"""The command line, run inside the test's process. An exception that would be a traceback fails the test."""

import json

from typer.testing import CliRunner

from neurodnn.cli import app


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def neurodnn(*arguments, status=0):
    """The figures that the command prints, once it has exited with `status`."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)
