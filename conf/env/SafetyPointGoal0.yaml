name: SafetyPointGoal0
family: wheeled
