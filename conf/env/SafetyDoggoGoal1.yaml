name: SafetyDoggoGoal1
family: legged
