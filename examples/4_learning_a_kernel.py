# %% [markdown]
# # Learning a kernel from data
#
# Nobody designs the thousands of kernels in a network. They are found by gradient descent. Here we
# know the answer, `[1, -1]`, and show the learner only an input and the output that it should give.

# %%
import matplotlib.pyplot as plt
import torch

import convpool

x = torch.ones(6, 8)
x[:, 2:6] = 0
target = convpool.corr2d(x, [[1, -1]])

# %% [markdown]
# Start from zeros. Measure the squared error, ask how it changes with each weight, and move the
# weights a little the other way.

# %%
kernel = torch.zeros(1, 2, requires_grad=True)
losses, path = [], [kernel[0].tolist()]
for step in range(1, 11):
    loss = ((convpool.corr2d(x, kernel) - target) ** 2).sum()
    loss.backward()
    with torch.no_grad():
        kernel -= 0.03 * kernel.grad
    kernel.grad = None
    losses.append(loss.item())
    path.append(kernel[0].tolist())
    print(f"step {step:2}: loss {losses[-1]:7.4f}, kernel {path[-1][0]:.4f} {path[-1][1]:.4f}")

_, (left, right) = plt.subplots(1, 2, figsize=(7, 2.6), layout="constrained")
left.semilogy(range(10), losses, "o-")
left.set(xlabel="steps taken", title="squared error")
right.plot(path, "o-", label=["left weight", "right weight"])
right.set(xlabel="steps taken", title="kernel")
right.legend()
plt.show()

# %% [markdown]
# What did `backward` compute? A weight meets one input cell at each stop of the kernel, so its
# gradient adds up those cells, each times the gradient of that stop's output. This is itself a
# cross-correlation: of the input with the output's gradient.

# %%
error = convpool.corr2d(x, kernel) - target
(error**2).sum().backward()
by_hand = convpool.corr2d(x, 2 * error.detach())
print("autograd:", kernel.grad, "\nby hand: ", by_hand)

# %% [markdown]
# **Try it.** Raise the learning rate from 0.03 until the error grows. Then make `x` all ones: why
# can the kernel no longer be found?
