"""The flags that choose a run's settings."""

import argparse
from typing import Any

from sb3_marl.advice.recommendation import Recommendation, recommend
from sb3_marl.cli.arguments import add_import_flag, add_pairs, optional_count
from sb3_marl.experiments.logs import say
from sb3_marl.experiments.methods import method_of
from sb3_marl.experiments.runs import DEFAULT_TIMESTEPS
from sb3_marl.experiments.settings_files import checked_run, read_settings
from sb3_marl.zoo.catalogue import preset_settings
from sb3_marl.zoo.settings import with_changes


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--n-timesteps", type=optional_count, help="joint steps of a run, in all")
    parser.add_argument("-f", "--log-folder", default="logs", help="where runs go (default: logs)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-conf", "--conf-file", help="a YAML file of settings, in place of the tuned ones")
    source.add_argument("--preset", help="a published system's settings, in place of the tuned ones")
    add_pairs(parser, "-params", "--hyperparams", help="settings to change, such as gamma:0.9 n_envs:8")
    add_import_flag(parser)


def chosen_settings(
    args: argparse.Namespace, algo: str, env: str, base: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Apply the flags to the first of these that exists: a file or a preset, ``base``, the tuned settings."""
    tuned = method_of(algo).tuned_settings(env, args.hyperparams)
    if args.conf_file or args.preset:
        settings = preset_settings(args.preset) if args.preset else read_settings(args.conf_file, algo, env)
        # The tuned env_kwargs define the task, so they stay unless the file has its own.
        if "env_kwargs" in tuned:
            settings.setdefault("env_kwargs", tuned["env_kwargs"])
    else:
        settings = tuned if base is None else base
    return checked_run(algo, env, _with_flags(settings, args)).settings


def recommendation(args: argparse.Namespace, seed: int) -> Recommendation:
    """What ``--algo auto`` chooses, for the env and the length that the flags give."""
    if args.conf_file or args.preset:
        raise ValueError(
            "--algo auto chooses the settings itself. Change single ones with --hyperparams, or name the algorithm "
            "that the file or the preset is for."
        )
    given = _with_flags({}, args)
    if args.minutes is None:
        advice = recommend(args.env, given["env_kwargs"], given.get("n_timesteps", DEFAULT_TIMESTEPS))
        if (given.get("policy_kwargs") or {}).get("batch_norm"):  # It takes LayerNorm's place.
            advice.settings.get("policy_kwargs", {}).pop("layer_norm", None)
        return advice
    if "n_timesteps" in given:
        raise ValueError("--minutes and --n-timesteps both say how long to train. Pass one of them.")
    if given.keys() - {"env_kwargs"}:
        raise ValueError("With --minutes a race chooses the settings, so --hyperparams cannot change them. Use -n.")
    if args.verbose:
        say(f"Racing a few candidates, for up to two thirds of the {args.minutes:g} minutes.")
    advice = recommend(args.env, given["env_kwargs"], minutes=args.minutes, seed=seed, verbose=args.verbose)
    advice.model.env.close()  # The run starts anew, so that its folder's settings and seed repeat it.
    return advice


def _with_flags(settings: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    settings = with_changes(settings, args.hyperparams, "--hyperparams")
    settings = with_changes(settings, {"env_kwargs": args.env_kwargs}, "--env-kwargs")
    if args.n_timesteps is not None:
        settings["n_timesteps"] = args.n_timesteps
    return settings
