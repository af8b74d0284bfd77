"""Training an image classifier: its data, the loop, checkpoints, and pictures of how it went."""
