"""Trace a model with torch.export and replay it on a Builder, collecting every obstacle on the way."""

import io
import operator
import re
import traceback
import warnings
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from neurodnn.converters.capture import spatial, weighted  # noqa: F401 (they fill HANDLERS)
from neurodnn.converters.capture.builder import OUTPUT, Builder, Obstacle, Value
from neurodnn.converters.capture.elementwise import Head, Sign, identity
from neurodnn.converters.capture.operations import BATCH, HANDLERS, Call
from neurodnn.errors import UnsupportedModelError
from neurodnn.ir.graph import Graph
from neurodnn.ir.linear import Shape, diagonal, grid
from neurodnn.ir.network import INPUT

_RETRAIN = "which has no spiking form. Retrain it to ReLU with `neurodnn train --relufy`."
_SMOOTH = {"gelu", "silu", "elu", "celu", "selu", "tanh", "mish", "softplus", "hardswish", "hardsigmoid", "log_sigmoid"}
_NORMS = {"layer_norm", "native_layer_norm", "group_norm", "native_group_norm", "instance_norm", "rms_norm"}
# These read only their argument's shape.
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_TAKE_SIGNS = {"mul", "where", "masked_fill"}
_TORCH = str(Path(torch.__file__).parent)


@dataclass(frozen=True)
class Unusable:
    """A result that cannot be converted, which is an obstacle only if the model's output depends on it."""

    reasons: tuple[str, ...]


def capture(model: nn.Module, shape: Shape) -> Graph:
    """The graph of a float32 model in eval mode, for samples of `shape`."""
    replay = _Replay(_export(model, shape), shape)
    with torch.no_grad():
        outputs = replay.run(Value(INPUT, shape), enable_io_processing=False)
    values = [out.of if isinstance(out, Head) else out for out in outputs]
    reasons = dict.fromkeys(reason for value in values if isinstance(value, Unusable) for reason in value.reasons)
    if reasons:
        raise UnsupportedModelError("\n".join(reasons))
    if len(outputs) != 1 or not isinstance(outputs[0], Value | Head):
        raise UnsupportedModelError("The model must return one tensor of scores. Wrap it in a module that does.")
    head = outputs[0] if isinstance(outputs[0], Head) else Head(outputs[0], "none", 1, "")
    builder, value = replay.builder, head.of
    builder.origin = "the output layer"
    last = builder.linear([(value, diagonal(1.0, grid(value.shape)))], value.shape).node
    nodes = tuple(replace(node, name=OUTPUT) if name == last else node for name, node in builder.nodes.items())
    return Graph(shape, nodes, value.shape, head.activation, head.axis)


def _export(model: nn.Module, shape: Shape) -> fx.GraphModule:
    try:
        # torch prints its partial graph on failure, and warns about its own internals.
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            program = torch.export.export(model, (torch.zeros(BATCH, *shape),), strict=False)
            # Decomposing nothing still rewrites in-place operations, but takes seconds.
            if any(getattr(getattr(n.target, "_schema", None), "is_mutable", False) for n in program.graph.nodes):
                program = program.run_decompositions({})
            return program.module()  # type: ignore[return-value, unused-ignore]
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith(_TORCH)]
        place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
        cause = (
            "branches on the values of its activations, but a spiking network has fixed wiring. Remove the branch."
            if "DataDependent" in type(error).__name__
            else f"cannot be traced by torch.export: {str(error).partition(chr(10))[0]}. Use torch operations only."
        )
        raise UnsupportedModelError(f"{type(model).__name__}{place} {cause}") from error


class _Replay(fx.Interpreter):
    """Runs constant operations for real, and those that depend on the input on the builder."""

    def __init__(self, module: fx.GraphModule, shape: Shape) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.builder = Builder(shape)

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "call_module":  # torch's own check of the input's shape
            return None
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        traced: list[Any] = []
        map_aggregate((args, kwargs), lambda a: traced.append(a) if isinstance(a, _TRACED) else None)
        if n.op != "call_function" or not traced:
            return super().run_node(n)
        if n.target is operator.getitem:
            return args[0] if isinstance(args[0], Unusable) else super().run_node(n)
        name = getattr(n.target, "overloadpacket", n.target).__name__  # type: ignore[union-attr]
        if name in _SHAPE_ONLY:
            return n.target(torch.zeros(n.args[0].meta["val"].shape), *args[1:], **kwargs)  # type: ignore[operator, union-attr]
        self.builder.label, self.builder.origin = _place(n, name)
        reasons = [reason for item in traced for reason in _blocks(item, name, self.builder.origin)]
        try:
            if name not in HANDLERS:
                raise Obstacle(_refusal(name))
            if name == "sigmoid" and reasons:
                return Head(Unusable(tuple(reasons)), "sigmoid", 1, self.builder.origin)  # type: ignore[arg-type]
            if not reasons:
                return self._convert(n, name, args, kwargs)
        except (Obstacle, UnsupportedModelError) as obstacle:
            reasons.append(f"{self.builder.origin} {obstacle}")
        return Unusable(tuple(dict.fromkeys(reasons)))

    def _convert(self, n: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        schema = n.target._schema.arguments  # type: ignore[union-attr]
        arguments = {
            a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value) for i, a in enumerate(schema)
        }
        results = n.meta["val"]
        several = isinstance(results, tuple | list)
        first = results[0] if several else results
        if first.shape[:1] != (BATCH,):
            raise Obstacle(spatial.MIXES_SAMPLES)
        result = HANDLERS[name](Call(self.builder, n.target, arguments, tuple(first.shape[1:])))
        if not several or isinstance(result, list):
            return result
        extra = Unusable((f"{self.builder.origin} is used for its indices, which spikes do not carry. Drop them.",))
        return [result, *[extra] * (len(results) - 1)]


_TRACED = (Value, Sign, Head, Unusable)


def _blocks(item: Any, name: str, origin: str) -> tuple[str, ...]:
    """Why operation `name` cannot take `item`."""
    if isinstance(item, Unusable):
        return item.reasons
    if HANDLERS.get(name) is identity:
        return ()
    if isinstance(item, Head):
        earlier = item.of.reasons if isinstance(item.of, Unusable) else ()
        remedy = _RETRAIN if item.activation == "sigmoid" else "which has no spiking form. Remove it."
        return (*earlier, f"{item.origin} is a {item.activation} before the model's end, {remedy}")
    if isinstance(item, Sign) and name not in _TAKE_SIGNS:
        return (f"{origin} uses a comparison of activations, which has no spiking form. Use ReLU.",)
    return ()


def _refusal(name: str) -> str:
    if name in _SMOOTH:
        return f"is {name}, {_RETRAIN}"
    if name in _NORMS:
        return f"is {name}, which rescales each sample by its own statistics. Retrain with batch norm in its place."
    return f"is {name}, which has no spiking form. Replace it with linear layers, ReLU and pooling, and retrain."


def _place(node: fx.Node, name: str) -> tuple[str, str]:
    """A short name for the operation's population, and its module and source line for messages."""
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    label = path if path and kind.startswith("torch.nn.modules") else f"{path}.{name}".lstrip(".")
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f" ({Path(file).name}:{line})" for file, line in frames if not file.startswith(_TORCH)]
    module = f"{path} [{kind.rpartition('.')[2]}]" if path else "the model"
    return label, module + "".join(lines[-1:])
