name: SafetyDoggoFadingHard2
family: legged
