name: SafetyPointFadingHard0
family: wheeled
