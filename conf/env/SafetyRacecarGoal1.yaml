name: SafetyRacecarGoal1
family: wheeled
