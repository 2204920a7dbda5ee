name: SafetyCarGoal0
family: wheeled
