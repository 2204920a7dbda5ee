name: SafetyDoggoPush1
family: legged
