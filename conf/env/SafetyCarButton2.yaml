name: SafetyCarButton2
family: wheeled
