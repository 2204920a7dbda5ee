name: SafetyAntGoal1
family: legged
