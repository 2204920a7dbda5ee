name: SafetyAntVelocity-v0
family: velocity
