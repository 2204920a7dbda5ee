name: SafetySwimmerVelocity
family: velocity
