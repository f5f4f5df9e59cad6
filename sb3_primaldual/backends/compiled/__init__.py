"""Forward pass, backward pass and Adam for plain MLPs, in numba, on the memory of the torch parameters themselves."""
