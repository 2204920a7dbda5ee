name: SafetyHalfCheetahVelocity-v0
family: velocity
