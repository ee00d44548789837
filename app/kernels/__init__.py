"""The implementations of the operations in `ir/ops.py`: in torch, in C and in Triton."""
