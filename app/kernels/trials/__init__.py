"""Each operation on random weights and ragged shapes, to hold a back end against the reference."""
