name: SafetyCarPush1
family: wheeled
