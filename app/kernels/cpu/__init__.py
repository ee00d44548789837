"""The tuned CPU kernels, in C, and what it takes to replay a stage with them."""
