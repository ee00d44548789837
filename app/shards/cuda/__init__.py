"""The CUDA backend: streams, CUDA graphs, memory, peer copies and expert offload."""
