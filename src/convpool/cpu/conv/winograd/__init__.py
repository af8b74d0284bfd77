"""Winograd's F(4×4, 3×3): a patch of 4×4 outputs from 36 multiplications in place of 144."""

from convpool.cpu.conv.winograd.forward import convolve
from convpool.cpu.conv.winograd.patches import applies, cycles
from convpool.cpu.conv.winograd.weight_grad import weight_grad

__all__ = ["applies", "convolve", "cycles", "weight_grad"]
