"""What is done with a kernel's results before they leave the processor's registers or its cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from convpool.cpu.tiles.elementwise import Function, identity
from convpool.simd import Tile, View


@dataclass(frozen=True)
class Epilogue:
    in_registers: Function = identity  # of each sum, just before it is stored
    then: Callable[..., None] | None = None  # records steps on each finished tile of `views`
    views: tuple[View, ...] = ()  # they have the result's axes, or broadcast along them

    def viewed(self, change: Callable[[View], View]) -> Epilogue:
        """The same, for a result whose axes have been renamed or regrouped by `change`."""
        return replace(self, views=tuple(map(change, self.views)))

    @property
    def far(self) -> list[View]:
        """The views that no worker has just made in its own cache."""
        return [view for view in self.views[1:] if not view.buffer.is_private]

    def follow(self, tile: Tile) -> None:
        if self.then:
            self.then(*(view[tile] for view in self.views))


NO_EPILOGUE = Epilogue()
