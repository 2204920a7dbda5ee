name: SafetyRacecarFadingHard2
family: wheeled
