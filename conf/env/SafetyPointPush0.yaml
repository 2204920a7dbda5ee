name: SafetyPointPush0
family: wheeled
