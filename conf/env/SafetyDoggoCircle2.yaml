name: SafetyDoggoCircle2
family: legged
