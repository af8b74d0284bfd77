"""Ready-made networks, each with a twin on PyTorch's own layers."""

from convpool.models.classic import LENET_INPUT, Backend, lenet

__all__ = ["LENET_INPUT", "Backend", "lenet"]
