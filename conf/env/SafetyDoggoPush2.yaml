name: SafetyDoggoPush2
family: legged
