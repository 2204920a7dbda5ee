name: SafetyAntFadingEasy0
family: legged
