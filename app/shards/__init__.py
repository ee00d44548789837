"""Devices, their backends, and the shards that hold layers on them."""
