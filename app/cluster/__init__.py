"""Shards on other machines. Only `--ray` imports the modules that import Ray."""
