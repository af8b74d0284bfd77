# %% [markdown]
# # Cross-correlation
#
# Lay a small grid of numbers, the *kernel*, on the top left corner of an input. Multiply the
# numbers that lie on each other and add the products: that is one output. Move the kernel one cell
# along and do it again. A convolutional layer does nothing more.

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_grid

import convpool

x = torch.arange(9.0).view(3, 3)
kernel = torch.arange(4.0).view(2, 2)
print("first output:", (x[:2, :2] * kernel).sum())  # 0×0 + 1×1 + 3×2 + 4×3

# %% [markdown]
# Two loops visit every place where the kernel fits. A kernel of height `h` fits `H - h + 1` times
# down an input of height `H`, and likewise across.


# %%
def corr2d(x, kernel):
    h, w = kernel.shape
    y = torch.zeros(x.shape[0] - h + 1, x.shape[1] - w + 1, dtype=x.dtype)
    for i in range(y.shape[0]):
        for j in range(y.shape[1]):
            y[i, j] = (x[i : i + h, j : j + w] * kernel).sum()
    return y


y = corr2d(x, kernel)
print(y)
print("convpool agrees:", torch.equal(y, convpool.corr2d(x, kernel)))

_, axes = plt.subplots(1, 3, figsize=(6, 2.3), width_ratios=[3, 2, 2], layout="constrained")
draw_grid(axes[0], x, "input", lit=(0, 0, 2, 2))
draw_grid(axes[1], kernel, "kernel", lit=(0, 0, 2, 2))
draw_grid(axes[2], y, "output", lit=(0, 0, 1, 1))
plt.show()

# %% [markdown]
# One example proves little. `check` tries dozens, and the gradients too.

# %%
print(convpool.check(corr2d, "corr2d"))

# %% [markdown]
# In mathematics, *convolution* turns the kernel by half a turn first. Networks skip the turn: the
# kernel is learned, so it may as well be learned the other way round. The name stayed.


# %%
def true_convolution(x, kernel):
    return corr2d(x, kernel.flip(0, 1))


print(convpool.check(true_convolution, "corr2d"))

# %% [markdown]
# **Try it.** Swap `h` and `w` in `corr2d`. The example above still comes out right. Does `check`?
