name: SafetyCarCircle1
family: wheeled
