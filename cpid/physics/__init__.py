"""MuJoCo's equations for several worlds at once, one in each lane of the CPU's vector registers.

`Simulator` in `simulator.py` is the entry point, and `forward.py` lists the stages. See docs/physics.md.
"""
