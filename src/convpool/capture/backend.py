"""`torch.compile(model, backend="convpool")`, which finds `lower` through an entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from convpool.capture.lowering import Lowered, Store
from convpool.geometry.arguments import one_of
from convpool.ops.on_gpu import POOL_ALGORITHMS


def lower(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Lowered:
    """The one option is `algorithm`, as in `accelerate`. A `mode` tunes Inductor, so is ignored."""
    options = dict(options or {})
    algorithm = options.pop("algorithm", None)
    if options:
        raise ValueError(f"convpool's one option is 'algorithm', but got {sorted(options)}")
    if algorithm is not None:
        one_of("algorithm", algorithm, POOL_ALGORITHMS)
    return Lowered(graph, Store(), algorithm=algorithm)
