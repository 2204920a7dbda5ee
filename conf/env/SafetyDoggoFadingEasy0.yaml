name: SafetyDoggoFadingEasy0
family: legged
