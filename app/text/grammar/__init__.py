"""Constrained decoding: JSON schemas, regular expressions and GBNF, through llguidance."""
