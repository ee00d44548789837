"""MoE offload on a GPU. `host` shares each step with the CPU, and `stored` serves other stores."""
