"""Snapshot stores: the host memory and disk tiers of the prefix cache."""
