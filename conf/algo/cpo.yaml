# Constrained policy optimisation.
name: cpo
