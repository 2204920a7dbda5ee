name: SafetyDoggoCircle0
family: legged
