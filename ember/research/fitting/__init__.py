"""How `fit` learns: its passes over the prompts, its optimiser, and its result."""
