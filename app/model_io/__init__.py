"""Model files: reading GGUF, resolving names, downloading from the hub."""
