name: SafetyCarFadingEasy0
family: wheeled
