name: SafetyAntFadingEasy2
family: legged
