name: SafetyDoggoFadingEasy1
family: legged
