name: SafetyCarFadingHard1
family: wheeled
