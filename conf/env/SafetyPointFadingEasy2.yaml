name: SafetyPointFadingEasy2
family: wheeled
