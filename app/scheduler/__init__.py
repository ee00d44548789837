"""What runs next, and where. Integer work: no tensors here."""
