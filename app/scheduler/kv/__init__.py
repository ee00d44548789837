"""The KV cache: page allocation, prefix caching, and offload to host memory and disk."""
