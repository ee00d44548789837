"""Stores for what is not on a device: KV snapshots and expert weights, as plain bytes."""
