"""What runs next, and where. It works on integers, and never imports torch."""
