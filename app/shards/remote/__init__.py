"""Shards on other machines, through Ray. Only `--ray` imports these modules."""
