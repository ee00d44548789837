"""Every operation in plain float32 torch: its definition, and the fallback for tuned kernels.

A function takes the batch, then the operation's arguments by name. Values are [token, width].
"""
