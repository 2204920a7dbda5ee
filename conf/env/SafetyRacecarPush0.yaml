name: SafetyRacecarPush0
family: wheeled
