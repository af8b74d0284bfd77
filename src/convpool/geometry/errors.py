"""The errors for shapes and arguments that do not fit together."""


class GeometryError(RuntimeError, ValueError):
    """Shapes or arguments that do not fit together.

    PyTorch's functions raise RuntimeError for these mistakes and its layers raise ValueError.
    This is both, so that code written for either catches it.
    """

    def __str__(self) -> str:
        return ": ".join(reversed(self.args))

    def during(self, call: str) -> "GeometryError":
        """The same error, shown after a description of the call that met it."""
        return type(self)(self.args[0], call)


class RankError(GeometryError, IndexError):
    """An input with too few or too many dimensions, for which PyTorch may raise IndexError."""
