name: SafetyCarFadingHard0
family: wheeled
