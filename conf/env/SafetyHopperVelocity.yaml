name: SafetyHopperVelocity
family: velocity
