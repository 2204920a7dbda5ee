name: SafetyPointPush2
family: wheeled
