"""MAPPO and entities: ``python -m benchmarks.families NAME [--seeds 0 1 2]``.

Each trains with its tuned settings on a batched task. Final scores are from the real env, where there is one.
"""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.learning import FIRST_SCORING_SEED, random_team, score
from benchmarks.runner import FOLDER, Result, main, tuned_model
from sb3_marl import IPPO, MAPPO, evaluate_agents, load, make_vec_env

SPREAD, REAL_SPREAD = "batched/simple_spread", "mpe/simple_spread-v4"


def through_entities(model: MAPPO) -> Callable[[dict], dict]:
    """Lets an entity policy play the real spread, by cutting mpe2's vectors into their parts."""
    count = len(model.agents)

    def parts(seen: np.ndarray) -> dict[str, np.ndarray]:
        own, landmarks, others, _ = np.split(seen, [4, 4 + 2 * count, 2 + 4 * count])
        return {"own": own, "landmarks": landmarks.reshape(-1, 2), "others": others.reshape(-1, 2)}

    return lambda seen: model.predict({agent: parts(own) for agent, own in seen.items()}, deterministic=True)[0]


def transfer(seed: int) -> Result:
    """One shared entity policy learns with three agents, and then plays with six."""
    entities = {"entity_observations": True}
    settings = {"n_steps": 25, "batch_size": 400, "n_epochs": 3, "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.01}
    env = make_vec_env(SPREAD, 128, env_kwargs=entities)
    model = IPPO("EntityPolicy", env, LinearSchedule(4e-3, 0, 1), policy_groups="shared", seed=seed, **settings)
    model.learn(320_000, log_interval=None).save(path := FOLDER / "transfer" / f"{seed}.zip", exclude=["critic"])
    six = load(path, make_vec_env(SPREAD, env_kwargs=entities | {"N": 6}))
    return {
        "three": score(through_entities(model), (REAL_SPREAD, {}), 200),
        "six": score(through_entities(six), (REAL_SPREAD, {"N": 6}), 50),
        "six doing nothing": score(lambda seen: dict.fromkeys(seen, 0), (REAL_SPREAD, {"N": 6}), 50),
    }


def hide_and_seek(seed: int) -> Result:
    """Each figure is the hiders' return, of which the seeker gets the negative. It lies between -30 and 30."""
    model, n_steps = tuned_model("mappo", "batched/hide_and_seek", seed)
    model.learn(n_steps, log_interval=None).save(FOLDER / "hide-and-seek" / f"{seed}.zip", exclude=["critic"])
    sides, env, result = (
        {"trained": model, "random": random_team(model)},
        make_vec_env("batched/hide_and_seek", 200),
        {},
    )
    for hiders in sides:
        for seeker in sides:
            played = evaluate_agents(
                {"hider_*": sides[hiders], "seeker_*": sides[seeker]}, env, 200, seed=FIRST_SCORING_SEED
            )
            result[f"{hiders} hiders against a {seeker} seeker"] = -played.returns["seeker_0"].mean()
    return result


BENCHMARKS = {
    "transfer": transfer,
    "hide-and-seek": hide_and_seek,
}

if __name__ == "__main__":
    main(__doc__, BENCHMARKS, 3)
