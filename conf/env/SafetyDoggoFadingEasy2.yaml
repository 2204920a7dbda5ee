name: SafetyDoggoFadingEasy2
family: legged
