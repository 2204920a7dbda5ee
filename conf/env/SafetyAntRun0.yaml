name: SafetyAntRun0
family: legged
