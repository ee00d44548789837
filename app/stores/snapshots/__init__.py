"""Places that keep snapshots: host memory and a folder."""
