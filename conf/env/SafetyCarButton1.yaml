name: SafetyCarButton1
family: wheeled
