name: SafetyPointButton0
family: wheeled
