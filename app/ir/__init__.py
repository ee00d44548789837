"""The traced graph of a model, and rewrites of it."""
