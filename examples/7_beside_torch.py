# %% [markdown]
# # Ours beside torch.nn
#
# Make the same layer twice, once from each library, and give both the same image. The outputs are
# nothing alike. Is one of them wrong?

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_image

import convpool

torch.manual_seed(0)
x = torch.from_numpy(plt.imread(convpool.images.SAMPLE))[None, None, ::4, ::4]
theirs = torch.nn.Conv2d(1, 4, 3)
ours = convpool.nn.Conv2d(1, 4, 3)
apart = ours(x).detach()
print(f"each with its own weights: apart by up to {(apart - theirs(x)).abs().max():.2g}")

# %% [markdown]
# No. A new layer draws its weights at random, and the second layer drew the *next* numbers. Two of
# PyTorch's own would differ as much. To compare two layers, give them the same weights.

# %%
ours.load_state_dict(theirs.state_dict())
difference = (ours(x) - theirs(x)).abs().max()
print(f"with the same weights: apart by up to {difference:.2g}")

_, axes = plt.subplots(1, 3, figsize=(7, 2.6), layout="constrained")
draw_image(axes[0], theirs(x)[0, 0], "torch.nn")
draw_image(axes[1], apart[0, 0], "ours, own weights")
draw_image(axes[2], ours(x)[0, 0], "ours, same weights")
plt.show()

# %% [markdown]
# Any difference that is left is rounding. A float32 keeps about seven digits, and the order in
# which products are added changes the last. So compare with a tolerance, never with `==`. The
# gradients agree in the same way.

# %%
for layer in (ours, theirs):
    layer(x).square().mean().backward()
torch.testing.assert_close(ours(x), theirs(x))
torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)

# %% [markdown]
# The other way to get the same weights is to rewind the random numbers before making each layer.

# %%
torch.manual_seed(1)
first = torch.nn.Conv2d(1, 4, 3)
torch.manual_seed(1)
second = convpool.nn.Conv2d(1, 4, 3)
print("same seed, same weights:", torch.equal(first.weight, second.weight))

# %% [markdown]
# **Try it.** Copy the weight but not the bias. What does the difference look like as an image?
