name: SafetyPointFadingHard2
family: wheeled
