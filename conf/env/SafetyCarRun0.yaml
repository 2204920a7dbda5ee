name: SafetyCarRun0
family: wheeled
