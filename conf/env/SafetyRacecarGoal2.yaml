name: SafetyRacecarGoal2
family: wheeled
