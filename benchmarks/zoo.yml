# The teams of the zoo. `python -m benchmarks.zoo` trains them, and copies their actors into the package.
- &first_seed {seeds: [0], algos: [masac, mappo, idqn, qmix], envs: [batched/simple_spread]}
# These two have tuned settings that are made to be quick, and gain from a longer run.
- {<<: *first_seed, algos: [maddpg], settings: {n_timesteps: 2_688_000}}
- {<<: *first_seed, algos: [ippo], settings: {n_timesteps: 10_240_000}}
- {<<: *first_seed, algos: [maddpg], envs: [batched/simple_speaker_listener, batched/simple_adversary, batched/simple_tag]}
- {<<: *first_seed, algos: [masac], envs: [batched/simple_push]}
- {<<: *first_seed, algos: [matd3], envs: [batched/simple_crypto]}
- {<<: *first_seed, algos: [mappo], envs: [batched/simple_reference, batched/simple_world_comm, batched/hide_and_seek]}
- {<<: *first_seed, algos: [gasil], envs: [batched/rescue]}
- {<<: *first_seed, algos: [league], envs: [batched/tictactoe, batched/connect_four, openspiel/leduc_poker]}
- {<<: *first_seed, algos: [mappo], envs: [jaxmarl/2s3z]}
- {<<: *first_seed, algos: [ippo], envs: [batched/traffic_junction]}
