name: SafetyCarFadingHard2
family: wheeled
