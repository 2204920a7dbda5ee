name: SafetyRacecarGoal0
family: wheeled
