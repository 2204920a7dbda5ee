name: SafetyHumanoidVelocity-v0
family: velocity
