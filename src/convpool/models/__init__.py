"""Ready-made networks, each with a twin on PyTorch's own layers."""

from convpool.models.catalogue import MODELS, ModelName
from convpool.models.classic import lenet, lenet_relu
from convpool.models.modern import fast
from convpool.models.twins import Backend

__all__ = ["MODELS", "Backend", "ModelName", "fast", "lenet", "lenet_relu"]
