"""The `neurodnn` command. Verbs import their work when they run, so that `--help` is instant."""

import typer

app = typer.Typer(
    help="Train, convert, simulate and export integer spiking networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    app(prog_name="neurodnn")
