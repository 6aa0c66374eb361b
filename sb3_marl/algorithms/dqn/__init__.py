"""Q-learning: IDQN, VDN and QMIX."""
