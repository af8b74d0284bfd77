# %% [markdown]
# # Edge detection
#
# The kernel `[1, -1]` subtracts each pixel's right-hand neighbour from it. Where the two are alike
# the answer is 0, so all that remains of an image is the places where it changes.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from drawing import draw_image

import convpool

stripe = torch.ones(6, 8)
stripe[:, 2:6] = 0
edges = convpool.corr2d(stripe, [[1, -1]])
print(edges)  # 1 from light to dark, -1 from dark to light

# %% [markdown]
# It is blind to an edge that runs along it. That takes a second kernel, standing upright.

# %%
print("finds the stripe on its side:", bool(convpool.corr2d(stripe.T, [[1, -1]]).any()))
print("the upright kernel does:", bool(convpool.corr2d(stripe.T, [[1], [-1]]).any()))

# %% [markdown]
# A photograph has noise, and a difference of two pixels is mostly noise. Sobel's kernel averages
# three rows of differences. Its two orientations give the two parts of a slope, and Pythagoras
# gives the steepness. `filter2d` is cross-correlation for NumPy images, and keeps their size.

# %%
photo = plt.imread(convpool.images.SAMPLE)
sobel = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
across, down = convpool.filter2d(photo, sobel), convpool.filter2d(photo, sobel.T)

_, axes = plt.subplots(1, 4, figsize=(8, 2.3), layout="constrained")
draw_image(axes[0], photo, "photograph")
draw_image(axes[1], across, "change across", limit=1.5)
draw_image(axes[2], down, "change down", limit=1.5)
draw_image(axes[3], np.hypot(across, down).clip(max=1.5), "steepness")
plt.show()

# %% [markdown]
# Red is where the picture grows lighter, and blue where it grows darker. The tripod's upright
# column shows in the change across, and the skyline's roofs in the change down.
#
# **Try it.** Write a 3×3 kernel for diagonal edges. Why should its numbers add up to 0?
