name: SafetyDoggoRun0
family: legged
