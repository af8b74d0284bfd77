"""Training an image classifier: its data, the loop, and a picture of how it went."""
