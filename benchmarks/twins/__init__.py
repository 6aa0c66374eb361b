"""Fast batched twins of third-party envs, to train on. Each is tested step for step against the real env."""
