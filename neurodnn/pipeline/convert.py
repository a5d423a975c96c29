"""Converting a model that the command line names."""

from pathlib import Path
from typing import Any

from neurodnn.converters.convert import convert
from neurodnn.converters.ledger import summary
from neurodnn.ir.storage import check_replaceable
from neurodnn.pipeline.models import open_model
from neurodnn.pipeline.quantised import QUANTISED, read_quantised


def convert_model(spec: str, weights: Path | None, data: str, output: Path, **options: Any) -> dict[str, Any]:
    """Convert with `options` as for `convert`, save the network, and return its figures."""
    check_replaceable(output)
    quantised = Path(spec, QUANTISED)
    model = read_quantised(quantised) if quantised.is_file() and not weights else open_model(spec, weights)
    network = convert(model, data, **options)
    network.save(output)
    return summary(network) | {"network": str(output)}
