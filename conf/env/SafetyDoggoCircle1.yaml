name: SafetyDoggoCircle1
family: legged
