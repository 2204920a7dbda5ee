name: SafetyAntPush2
family: legged
