# An env from Gymnasium's registry. A copy with `id: my_module:MyEnv-v0` and its `kwargs` gives yours a name.
name: Gym
family: own
