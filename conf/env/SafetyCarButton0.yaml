name: SafetyCarButton0
family: wheeled
