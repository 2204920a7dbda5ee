name: SafetyRacecarFadingHard0
family: wheeled
