name: SafetyAntFadingEasy1
family: legged
