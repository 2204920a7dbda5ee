name: SafetyPointFadingEasy1
family: wheeled
