name: SafetySwimmerVelocity-v0
family: velocity
