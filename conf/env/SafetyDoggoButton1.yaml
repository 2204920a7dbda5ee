name: SafetyDoggoButton1
family: legged
