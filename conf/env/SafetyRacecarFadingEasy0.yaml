name: SafetyRacecarFadingEasy0
family: wheeled
