name: SafetyPointButton2
family: wheeled
