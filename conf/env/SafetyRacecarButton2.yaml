name: SafetyRacecarButton2
family: wheeled
