name: SafetyAntGoal0
family: legged
