name: SafetyAntFadingHard1
family: legged
