name: SafetyRacecarFadingEasy1
family: wheeled
