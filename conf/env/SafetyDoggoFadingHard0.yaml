name: SafetyDoggoFadingHard0
family: legged
