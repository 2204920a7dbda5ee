name: SafetyCarGoal2
family: wheeled
