name: SafetyPointCircle1
family: wheeled
