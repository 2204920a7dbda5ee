name: SafetyAntVelocity
family: velocity
