name: SafetyPointButton1
family: wheeled
