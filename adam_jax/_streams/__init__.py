"""Working a layer or a leaf at a time: inside the backward pass, and on arrays in host memory."""
