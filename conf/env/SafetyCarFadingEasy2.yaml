name: SafetyCarFadingEasy2
family: wheeled
