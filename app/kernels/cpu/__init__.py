"""The tuned CPU kernels, in C, and the runner that executes a stage with them."""
