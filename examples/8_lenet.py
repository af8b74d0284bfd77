# %% [markdown]
# # LeNet
#
# LeNet (LeCun, Bottou, Bengio and Haffner, 1998) puts the parts together. Twice, a convolution
# finds patterns and a pool shrinks the image. Three linear layers then turn what is left into ten
# scores.

# %%
import matplotlib.pyplot as plt
import torch
from drawing import draw_image
from torch import nn

import convpool
from convpool.nn import AvgPool2d, Conv2d
from convpool.training import fashion_mnist, idx

torch.manual_seed(0)
lenet = nn.Sequential(
    Conv2d(1, 6, kernel_size=5, padding=2),
    nn.Sigmoid(),
    AvgPool2d(2),
    Conv2d(6, 16, kernel_size=5),
    nn.Sigmoid(),
    AvgPool2d(2),
    nn.Flatten(),
    nn.Linear(16 * 5 * 5, 120),
    nn.Sigmoid(),
    nn.Linear(120, 84),
    nn.Sigmoid(),
    nn.Linear(84, 10),
)
print(convpool.summary(lenet, (1, 1, 28, 28)))

# %% [markdown]
# The convolutions do most of the work with few of the parameters, because each weight is used all
# over the image. The last column is how much of the input one value depends on. It grows from 5×5
# to 16×16, and only the first linear layer sees everything.
#
# Fashion-MNIST has 60,000 small photographs of clothes to learn from, and 10,000 to test on. It is
# downloaded (31 MB) unless it is installed already.

# %%
data = idx.load(fashion_mnist.locate(print))
images, labels = data.train.images / 255, data.train.labels
test_images, test_labels = data.test.images / 255, data.test.labels

# %% [markdown]
# The loop is the one that learned an edge detector, with two changes. Each step looks at a random
# batch, not at all the data. And Adam sizes each weight's step, which helps the small gradients
# behind four sigmoids. `accelerate` runs the same layers faster.

# %%
model = convpool.accelerate(lenet)
optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
for epoch in range(1, 4):
    for batch in torch.randperm(len(images)).split(200):
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(dim=1) for batch in test_images.split(200)])
    accuracy = (guesses == test_labels).float().mean().item()
    print(f"epoch {epoch}: {accuracy:.1%} of the test images are right")

# %% [markdown]
# Here are the six kernels that the first layer learned, and what each makes of a test image.

# %%
kernels, maps = lenet[0].weight[:, 0], lenet[:2](test_images[:1])[0]
figure, axes = plt.subplots(2, 7, figsize=(8, 2.9), layout="constrained")
figure.suptitle(f"{data.classes[test_labels[0]]}, taken for: {data.classes[guesses[0]]}")
axes[0, 0].axis("off")
draw_image(axes[1, 0], test_images[0, 0], "input")
for k in range(6):
    draw_image(axes[0, k + 1], kernels[k], f"kernel {k}", limit=kernels.abs().max().item())
    draw_image(axes[1, k + 1], maps[k], f"channel {k}")
plt.show()

# %% [markdown]
# **Try it.** Use `nn.ReLU` and `MaxPool2d`, and compare the first epoch. Then take the padding
# away, and let `summary` tell you what else must change.
