"""Functions from plan to plan. Each is another way to run the same model."""
