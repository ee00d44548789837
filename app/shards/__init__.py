"""A device and the layers on it."""
