name: SafetyRacecarButton0
family: wheeled
