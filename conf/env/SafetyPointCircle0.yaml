name: SafetyPointCircle0
family: wheeled
