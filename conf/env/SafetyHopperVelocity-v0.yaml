name: SafetyHopperVelocity-v0
family: velocity
