"""Jacobian and tuned lenses: their files, and which model each is for."""
