"""Model files: reading, finding, converting."""
