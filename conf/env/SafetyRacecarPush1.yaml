name: SafetyRacecarPush1
family: wheeled
