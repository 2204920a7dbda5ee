name: SafetyCarCircle0
family: wheeled
