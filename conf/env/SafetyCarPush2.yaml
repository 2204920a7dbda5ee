name: SafetyCarPush2
family: wheeled
