name: SafetyWalker2dVelocity
family: velocity
