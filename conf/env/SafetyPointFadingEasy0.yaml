name: SafetyPointFadingEasy0
family: wheeled
