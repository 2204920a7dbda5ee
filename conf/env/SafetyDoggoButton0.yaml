name: SafetyDoggoButton0
family: legged
