name: SafetyRacecarFadingEasy2
family: wheeled
