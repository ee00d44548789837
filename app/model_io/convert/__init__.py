"""Conversion of safetensors checkpoints to GGUF."""
