name: SafetyAntButton1
family: legged
