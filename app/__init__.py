"""Serve a GGUF model across mismatched devices, and move its layers while it runs."""
