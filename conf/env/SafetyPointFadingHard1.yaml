name: SafetyPointFadingHard1
family: wheeled
