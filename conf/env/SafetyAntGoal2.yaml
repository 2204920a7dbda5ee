name: SafetyAntGoal2
family: legged
