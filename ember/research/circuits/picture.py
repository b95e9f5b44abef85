def draw_circuit(*a): pass
