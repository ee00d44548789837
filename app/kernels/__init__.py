"""The operations that models are made of, and their implementations."""
