"""Time convpool's operators beside PyTorch's, and check their values in the same run."""
