name: SafetyRacecarPush2
family: wheeled
