name: SafetyWalker2dVelocity-v0
family: velocity
