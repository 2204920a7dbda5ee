name: SafetyRacecarCircle0
family: wheeled
