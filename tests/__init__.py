import os

# Before numpy and torch load. Their threads spin, and the other tests need the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
