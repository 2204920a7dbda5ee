name: CliffWalk
