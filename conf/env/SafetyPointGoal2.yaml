name: SafetyPointGoal2
family: wheeled
