name: SafetyRacecarFadingHard1
family: wheeled
