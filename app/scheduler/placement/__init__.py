"""Which device holds which layers: budgets, the solver, the balancer and moves."""
