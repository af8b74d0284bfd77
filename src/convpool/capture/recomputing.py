"""Making a checkpoint's second run of a module go the way that its first did.

`torch.utils.checkpoint` demands that both save the same tensors. A fused program saves others than
its layers would, and by the second run a hook may have come or gone.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import is_grad_enabled

from convpool.internals import saved_tensor_hooks

T = TypeVar("T")

_first_runs: WeakKeyDictionary[Any, list[tuple[object, Any]]] = WeakKeyDictionary()
_second_runs: WeakKeyDictionary[Any, Iterator[tuple[object, Any]]] = WeakKeyDictionary()


def repeatably(chooser: object, choose: Callable[..., T], *arguments: Any) -> T:
    """`choose(*arguments)`, or while a checkpoint recomputes, what `chooser` chose before."""
    hooks = saved_tensor_hooks(False)
    if not hooks or not is_grad_enabled():
        return choose(*arguments)
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", "") != "torch.utils.checkpoint":
        return choose(*arguments)
    # Only these hooks' closures tell one checkpoint from another.
    known = inspect.getclosurevars(pack).nonlocals
    if "target_frame_ref" in known:
        choices = _first_runs.get(known["target_frame_ref"](), [])
        earlier, choice = next(_second_runs.setdefault(pack, iter(choices)), (None, None))
        return choice if earlier is chooser else choose(*arguments)  # type: ignore[return-value]
    choice = choose(*arguments)
    if "frame" in known:
        _first_runs.setdefault(known["frame"], []).append((chooser, choice))
    return choice
