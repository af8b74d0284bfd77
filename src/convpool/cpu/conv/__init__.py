"""The three passes of a convolution, and the choice of algorithm and of lanes for each."""
