# %% [markdown]
# # Pooling
#
# Pooling slides a window too, but has no weights: it keeps the largest value in the window, or the
# average. It treats each channel alone. With a stride, it shrinks the image, so that later kernels
# cost less and see further.

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_grid

import convpool

x = torch.tensor([[1.0, 5, 2, 0], [3, 4, 8, 6], [9, 2, 1, 3], [0, 5, 7, 1]], requires_grad=True)
largest = convpool.pool2d(x, 2, "max", stride=2)
average = convpool.pool2d(x, 2, "avg", stride=2)
print(largest, average, sep="\n")

# %% [markdown]
# Going backward, a maximum hands its whole gradient to the cell that won, since nudging any other
# changes nothing. An average shares it equally.

# %%
(to_winners,) = torch.autograd.grad(largest.sum(), x)
(to_all,) = torch.autograd.grad(average.sum(), x)

_, axes = plt.subplots(2, 3, figsize=(7, 4.8), width_ratios=[4, 2, 4], layout="constrained")
for row, name, y, gradient in zip(
    axes, ["maximum", "average"], [largest, average], [to_winners, to_all], strict=True
):
    draw_grid(row[0], x, "input", lit=(0, 0, 2, 2))
    draw_grid(row[1], y, name, lit=(0, 0, 1, 1))
    draw_grid(row[2], gradient, "gradient of the input", lit=(0, 0, 2, 2))
plt.show()

# %% [markdown]
# A maximum says that a feature is there and forgets exactly where. A shift within the window goes
# unnoticed, but one that crosses into the next window does not.

# %%
for place in range(3):
    spot = torch.zeros(2, 6)
    spot[0, place] = 1
    print(spot[0].tolist(), "->", convpool.pool2d(spot, 2, stride=2)[0].tolist())

# %% [markdown]
# Two things catch people out. A pooling *layer* steps by its window unless told otherwise, where
# `pool2d` steps by 1. And a maximum's padding is -inf, not 0, so that it never wins.

# %%
print(convpool.nn.MaxPool2d(2)(x[None]).shape, convpool.pool2d(x, 2).shape)
print(convpool.pool2d(-torch.ones(2, 2), 3, padding=1))

# %% [markdown]
# **Try it.** Average pooling is a convolution. With which kernel? Write it, and test it with
# `convpool.check(yours, "avg_pool2d")`.
