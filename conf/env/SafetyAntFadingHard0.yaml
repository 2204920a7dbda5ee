name: SafetyAntFadingHard0
family: legged
