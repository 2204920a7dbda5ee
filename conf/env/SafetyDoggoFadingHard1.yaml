name: SafetyDoggoFadingHard1
family: legged
