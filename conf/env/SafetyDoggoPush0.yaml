name: SafetyDoggoPush0
family: legged
