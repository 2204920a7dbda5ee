name: SafetyCarPush0
family: wheeled
