name: SafetyPointCircle2
family: wheeled
