name: SafetyHalfCheetahVelocity
family: velocity
