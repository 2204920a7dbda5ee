"""TD learning and Q-learning from samples, and natural policy gradient under a cost constraint."""
