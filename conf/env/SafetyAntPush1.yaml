name: SafetyAntPush1
family: legged
