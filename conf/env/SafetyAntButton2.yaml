name: SafetyAntButton2
family: legged
