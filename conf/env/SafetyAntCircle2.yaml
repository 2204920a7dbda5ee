name: SafetyAntCircle2
family: legged
