# Penalised proximal policy optimisation.
name: p3o
