"""Opens the files of Stable-Baselines3 and RL Zoo, without running the code in them. Internal."""
