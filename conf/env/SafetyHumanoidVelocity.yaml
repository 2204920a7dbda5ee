name: SafetyHumanoidVelocity
family: velocity
