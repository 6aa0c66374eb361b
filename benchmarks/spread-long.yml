# The tuned settings of batched/simple_spread, for a longer run.
n_timesteps: 2_880_000
n_envs: 192
gradient_steps: 4
learning_starts: 4800
buffer_size: 200_000
learning_rate: lin_3e-3
policy_delay: 3
gamma: 0.87
tau: 0.07
action_noise: {type: gaussian, sigma: 0.4}
preactivation_penalty: 2e-3
policy_groups: shared
critic_groups: independent
policy_kwargs: {net_arch: {pi: [96, 64], qf: [128, 64]}}
