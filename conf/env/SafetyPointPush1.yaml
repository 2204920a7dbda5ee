name: SafetyPointPush1
family: wheeled
