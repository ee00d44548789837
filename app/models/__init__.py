"""Architectures: one file each, built from shared blocks."""
