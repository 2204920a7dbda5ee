name: SafetyDoggoGoal0
family: legged
