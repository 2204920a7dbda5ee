name: SafetyCarCircle2
family: wheeled
