name: SafetyPointGoal1
family: wheeled
