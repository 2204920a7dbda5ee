name: SafetyDoggoButton2
family: legged
