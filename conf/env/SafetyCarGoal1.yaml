name: SafetyCarGoal1
family: wheeled
