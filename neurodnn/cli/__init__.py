"""The `neurodnn` command. Verbs import their work when they run, so that `--help` is instant."""

import typer

from neurodnn.cli.deploying import convert, export, setup_lava, simulate, verify
from neurodnn.cli.inspecting import inspect, report
from neurodnn.cli.training import finetune, run, search, train

app = typer.Typer(
    help="Train, convert, simulate and export integer spiking networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for verb in (run, train, search, inspect, convert, finetune, simulate, export, verify, report, setup_lava):
    app.command()(verb)


def main() -> None:
    app(prog_name="neurodnn")
