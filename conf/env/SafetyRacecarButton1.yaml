name: SafetyRacecarButton1
family: wheeled
