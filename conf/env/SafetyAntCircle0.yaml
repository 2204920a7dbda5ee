name: SafetyAntCircle0
family: legged
