# The closed-form PD gains for reversible chains.
name: reversible
