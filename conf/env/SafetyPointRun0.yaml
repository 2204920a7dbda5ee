name: SafetyPointRun0
family: wheeled
