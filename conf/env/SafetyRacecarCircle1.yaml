name: SafetyRacecarCircle1
family: wheeled
