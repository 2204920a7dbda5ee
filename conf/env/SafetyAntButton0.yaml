name: SafetyAntButton0
family: legged
