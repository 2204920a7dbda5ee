name: SafetyAntPush0
family: legged
