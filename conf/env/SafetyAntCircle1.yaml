name: SafetyAntCircle1
family: legged
