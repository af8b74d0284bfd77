# %% [markdown]
# # Many channels
#
# A colour image is three planes, and inside a network there are hundreds. A kernel has one plane
# for each of the input's. Each pair is cross-correlated, and the results are added into *one*
# output plane.

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_grid

import convpool

x = torch.stack([torch.arange(9.0).view(3, 3) + c for c in range(2)])
kernel = torch.stack([torch.arange(4.0).view(2, 2) + c for c in range(2)])
parts = [convpool.corr2d(x[c], kernel[c]) for c in range(2)]
y = convpool.corr2d(x, kernel)
print(y, "\nis the sum of the parts:", torch.equal(y, parts[0] + parts[1]))

layout = [["x0", "k0", "y0", "sum"], ["x1", "k1", "y1", "sum"]]
_, axes = plt.subplot_mosaic(
    layout, figsize=(7, 4), width_ratios=[3, 2, 2, 2], layout="constrained"
)
for c in range(2):
    draw_grid(axes[f"x{c}"], x[c], f"input, channel {c}", lit=(0, 0, 2, 2))
    draw_grid(axes[f"k{c}"], kernel[c], f"kernel, channel {c}", lit=(0, 0, 2, 2))
    draw_grid(axes[f"y{c}"], parts[c], f"part {c}", lit=(0, 0, 1, 1))
draw_grid(axes["sum"], y, "output: their sum", lit=(0, 0, 1, 1))
plt.show()

# %% [markdown]
# For several output channels, take several such kernels. A layer's weight therefore has four axes:
# output channels, input channels, height and width. Each output channel gets one bias, added once.

# %%
weight = torch.stack([kernel, kernel + 1, kernel + 2])
outputs = convpool.corr2d(x, weight)
print(weight.shape, "gives", outputs.shape)
print(outputs)

# %% [markdown]
# A 1×1 kernel sees no neighbours. It only mixes the channels, with the same matrix at every pixel.

# %%
mix = torch.tensor([[1.0, 1.0], [1.0, -1.0], [0.0, 2.0]])
by_matrix = (mix @ x.view(2, 9)).view(3, 3, 3)
print("a matrix product:", torch.equal(convpool.corr2d(x, mix[:, :, None, None]), by_matrix))

# %% [markdown]
# Channels are where the cost lies: doubling them on both sides takes four times the work.

# %%
for channels in (32, 64):
    print(convpool.summary(convpool.nn.Conv2d(channels, channels, 3), (1, channels, 28, 28)))

# %% [markdown]
# **Try it.** Which 1×1 kernel turns red, green and blue into grey?
