name: SafetyAntFadingHard2
family: legged
