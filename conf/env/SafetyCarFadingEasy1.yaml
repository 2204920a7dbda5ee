name: SafetyCarFadingEasy1
family: wheeled
