# %% [markdown]
# # Padding and stride
#
# Every convolution shaves a rim off its input, and a corner cell is read only once. *Padding*
# surrounds the input with zeros, so that the kernel can be centred on the edge. *Stride* is how far
# the kernel moves between outputs: a stride of 2 halves each side.

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_grid
from torch.nn.functional import pad

import convpool

x = torch.arange(1.0, 26.0).view(5, 5)
kernel = torch.ones(3, 3)
y = convpool.corr2d(x, kernel, stride=2, padding=1)
print(y)

_, axes = plt.subplots(1, 2, figsize=(6, 3.6), width_ratios=[7, 4], layout="constrained")
draw_grid(axes[0], pad(x, (1, 1, 1, 1)), "input with padding 1", lit=(0, 2, 3, 3), padding=1)
draw_grid(axes[1], y, "3×3 sums at stride 2", lit=(0, 1, 1, 1))
plt.show()

# %% [markdown]
# A stride only drops outputs. Those that stay are the same numbers as at stride 1.

# %%
print("every other output:", torch.equal(y, convpool.corr2d(x, kernel, padding=1)[::2, ::2]))

# %% [markdown]
# The padded input has `size + 2 * padding` cells. After its first place, the kernel has
# `size + 2 * padding - kernel` cells left to cross, and each whole stride gives one more output.


# %%
def outputs(size, kernel, stride, padding):
    return (size + 2 * padding - kernel) // stride + 1


image = torch.zeros(8, 8)
for k, stride, padding in [(3, 1, 0), (3, 1, 1), (5, 1, 2), (3, 2, 1), (3, 3, 0)]:
    height, width = convpool.corr2d(image, torch.ones(k, k), None, stride, padding).shape
    formula = outputs(8, k, stride, padding)
    print(f"kernel {k}, stride {stride}, padding {padding}: {height}x{width}, formula {formula}")

# %% [markdown]
# An odd kernel with `padding = kernel // 2` keeps the size, which is why most kernels are 3×3, 5×5
# or 7×7. Height and width are independent, so each option may also be a pair.

# %%
uneven = convpool.corr2d(image, torch.ones(3, 5), stride=(3, 4), padding=(0, 1))
print(uneven.shape)

# %% [markdown]
# **Try it.** With kernel 3, stride 3 and no padding, which cells of `image` are never read?
