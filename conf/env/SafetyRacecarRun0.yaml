name: SafetyRacecarRun0
family: wheeled
