"""The verb that shows what a model would become, or what a network holds."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from neurodnn.cli.deploying import DATA_HELP, Weights
from neurodnn.cli.output import Json, as_text, printable, require, working
from neurodnn.errors import NeuroDNNError


def inspect(
    source: Annotated[str, typer.Argument(metavar="MODEL|NET.snn", help="A model as for convert, or a saved network.")],
    weights: Weights = None,
    data: Annotated[str | None, typer.Option(help=f"Gives a model's input shape: {DATA_HELP}")] = None,
    shape: Annotated[str | None, typer.Option(metavar="C,H,W", help="One sample's shape, in place of --data.")] = None,
    as_json: Json = False,
) -> None:
    """List all that keeps a model from converting, or else its populations. Of a network, show its figures."""
    with working(as_json) as figures:
        from neurodnn.ir.storage import load
        from neurodnn.pipeline.inspect import inspect_model, inspect_network

        if Path(source).suffix.lower() == ".snn":
            found = inspect_network(load(source))
        else:
            found = inspect_model(source, weights, data, None if shape is None else _shape(shape))
        obstacles, populations = found.get("obstacles", []), found.get("populations", [])
        figures.update(found if as_json else found | {"obstacles": len(obstacles) or None, "populations": None})
    if not as_json:
        typer.echo("\n".join(["", *map(printable, obstacles), *_table(populations)]))
    require(not obstacles, "the model does not convert as it is.")


def _shape(text: str) -> tuple[int, ...]:
    extents = re.split(r"[,x ]+", text.strip("()[] ,"))
    if not all(extent.isdecimal() and int(extent) for extent in extents):
        raise NeuroDNNError(f"--shape is {text!r}. Give one sample's extents with commas between, such as 3,32,32.")
    return tuple(map(int, extents))


def _table(rows: list[dict[str, Any]]) -> list[str]:
    def cell(key: str, value: Any) -> str:
        return "" if value is None else "x".join(map(str, value)) if key == "shape" else as_text(key, value)

    cells = [list(row) for row in rows[:1]] + [[cell(key, value) for key, value in row.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
