name: SafetyDoggoGoal2
family: legged
