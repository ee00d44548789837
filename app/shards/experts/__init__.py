"""Experts that are not all on their shard: what is cached there, and how the rest gets in."""
