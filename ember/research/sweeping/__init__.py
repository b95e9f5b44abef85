"""What the sweeps share: their variants, their cells, and the base of their results."""
