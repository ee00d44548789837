"""The operations as Triton kernels, on weights that stay quantized."""
