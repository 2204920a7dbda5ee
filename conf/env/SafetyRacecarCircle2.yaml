name: SafetyRacecarCircle2
family: wheeled
