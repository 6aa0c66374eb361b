"""``check_algorithm`` finds faults that are planted in sound algorithms, and explains them."""

from functools import partial

import numpy as np
import pytest
import torch as th
from torch import nn

from examples.facmac import FACMAC, FacmacPolicy
from sb3_marl import HAPPO, IDQN, MADDPG, MAPPO, MASAC, QMIX
from sb3_marl.extend import Loss, check_algorithm, policy_variants, td_loss
from tests.families import each_of
from tests.helpers.networks import stack_of


def test_the_report_is_printed(capsys):
    check_algorithm(MAPPO, checks=["optimizers", "priorities"])
    assert capsys.readouterr().out == (
        "passed   optimizers\nskipped  priorities: an on-policy algorithm has no replay buffer\n\nNo problems found.\n"
    )


def test_spaces_that_an_algorithm_refuses_are_left_out():
    class ContinuousOnly(FACMAC):
        @classmethod
        def unsupported_reason(cls, roster):
            if any(action.dtype != np.float32 for _, action in roster.agent_spaces.values()):
                return "Only continuous actions."
            return super().unsupported_reason(roster)

    report = check_algorithm(ContinuousOnly, checks=["masks", "spaces"])
    assert (report.passed, list(report.skipped)) == (["spaces"], ["masks"])


class ForgetsTheActors(FACMAC):
    def update(self, batch):
        self.updater.step("critic", self.compute_critic_loss(batch))
        self.updater.update_targets()


class ForgetsTheTargets(FACMAC):
    def update(self, batch):
        self.updater.step("critic", self.compute_critic_loss(batch))
        self.updater.step("actor", self.compute_actor_loss(batch))


class ForgetsANetwork(FACMAC):
    def build_networks(self):
        super().build_networks()
        self.policy.bonus = nn.Linear(1, 1)


class GlobalNoise(FACMAC):
    def compute_targets(self, batch):
        return super().compute_targets(batch) + th.randn(batch.rewards.shape)


class CountsItsUpdates(FACMAC):
    n_calls = 0

    def update(self, batch):
        self.n_calls += 1
        super().update(batch)


class CountsInLearnFrom(HAPPO):
    """The fault is in a function that ``learn_from`` passes to ``run_update``, and not in ``update``."""

    n_calls = 0

    def learn_from(self, rollout):
        def count(batch):
            self.n_calls += 1

        self.run_update(count, next(iter(rollout.minibatches())))
        super().learn_from(rollout)


class BranchesOnATensor(FACMAC):
    def update(self, batch):
        if batch.rewards.mean() > 0:
            super().update(batch)


class ReadsALoss(FACMAC):
    def compute_actor_loss(self, batch):
        loss = super().compute_actor_loss(batch)
        return Loss(loss.terms / abs(loss.terms.sum().item()))


class PlainMean(HAPPO):
    def update(self, batch):
        losses = td_loss(self.policy.assess_critics(batch.observations, batch.lstm_inputs), batch.returns)
        self.updater.step("critic", Loss(losses / losses.shape[1]))


class WeightsByPresence(FACMAC):
    def update(self, batch):
        super().update(batch._replace(observations=batch.observations._replace(loss_mask=None)))


class UsesGamma(FACMAC):
    def compute_targets(self, batch):
        return super().compute_targets(batch._replace(discounts=th.full_like(batch.discounts, self.gamma)))


class NeverBootstraps(FACMAC):
    def compute_targets(self, batch):
        return batch.rewards


class IgnoresPriorities(FACMAC):
    def compute_critic_loss(self, batch):
        return super().compute_critic_loss(batch._replace(importance=None))


class TargetsIgnoreMasks(FACMAC):
    def compute_targets(self, batch):
        return super().compute_targets(batch._replace(next_observations=batch.next_observations._replace(masks=[None])))


class UnmaskedPolicy(FacmacPolicy):
    def choose(self, observations, rnn_state, request):
        return super().choose(observations._replace(masks=[None]), rnn_state, request)


class ActsWithoutMasks(FACMAC):
    policy_aliases = policy_variants(UnmaskedPolicy)


class OneBlockOnly(FACMAC):
    def update(self, batch):
        (actions,) = batch.actions
        super().update(batch._replace(actions=[actions]))


class OneActorEach(HAPPO):
    def build_networks(self):
        self.policy.critic = self.policy.make_critics()
        for agent in range(len(self.agents)):
            self.add_optimizer(f"actor_{agent}", stack_of(self.policy.actor, agent))
        self.add_optimizer("critic", self.policy.critic)


class ActsWithItsTarget(FacmacPolicy):
    @property
    def acting_actor(self):
        return getattr(self, "actor_target", self.actor)

    def acting_state(self):
        return super().acting_state() | self.actor.state_dict(prefix="actor.")


class NeedsMoreThanItsActor(FACMAC):
    policy_aliases = policy_variants(ActsWithItsTarget)


class UnsavedGenerator(FACMAC):
    def build_networks(self):
        super().build_networks()
        # A checkpoint would hold a generator that is an attribute, but none that hides in a function.
        self.policy.draw = partial(th.randn, generator=th.Generator().manual_seed(0))

    def compute_targets(self, batch):
        return super().compute_targets(batch) + self.policy.draw(batch.rewards.shape)


class NeedsEveryoneToAct(MAPPO):
    def update(self, batch):
        counted = batch.observations.counted
        super().update(batch._replace(observations=batch.observations._replace(loss_mask=counted * counted.amin(0))))


class UnmaskedLikelihoods(MAPPO):
    def update(self, batch):
        super().update(batch._replace(observations=batch.observations._replace(masks=[None])))


class Descends(FACMAC):
    def compute_actor_loss(self, batch):
        return Loss(-super().compute_actor_loss(batch).terms)


@pytest.mark.parametrize(
    ("algorithm", "check", "message"),
    [
        (ForgetsTheActors, "optimizers", "'actor' never stepped"),
        (ForgetsTheTargets, "optimizers", "update_targets()"),
        (ForgetsANetwork, "optimizers", "No optimiser trains policy.bonus"),
        (GlobalNoise, "seeds", "generator=self.generator"),
        (CountsItsUpdates, "side effects", "changes self.n_calls"),
        (CountsInLearnFrom, "side effects", "changes self.n_calls"),
        (BranchesOnATensor, "side effects", "reads a tensor's value (" + __file__),
        (ReadsALoss, "side effects", "reads a tensor's value"),
        (PlainMean, "deaths", "not with mean() or sum()"),
        (WeightsByPresence, "loss mask", "averaged(losses, observations)"),
        (UsesGamma, "discounts", "ignores batch.discounts"),
        (IgnoresPriorities, "priorities", "ignores batch.importance"),
        (TargetsIgnoreMasks, "masks", "ignores batch.next_observations.masks"),
        (UnmaskedLikelihoods, "masks", "ignores batch.observations.masks"),
        (ActsWithoutMasks, "masks", "their masks forbade"),
        (OneBlockOnly, "spaces", "ValueError in update (" + __file__),
        (OneActorEach, "groups", "share a network"),
        (NeedsMoreThanItsActor, "saving", "needs only its actor"),
        (UnsavedGenerator, "resuming", "something is not saved"),
        (ForgetsTheTargets, "warm start", "actors_may_learn()"),
        (Descends, "learning", "the losses' signs"),
        (NeverBootstraps, "time limits", "must be bootstrapped"),
    ],
)
def test_a_fault_is_found_and_explained(algorithm, check, message):
    report = check_algorithm(algorithm, checks=[check], verbose=False)
    assert message in report.errors[check]
    assert f"FAILED   {check}: " in repr(report)


@pytest.mark.parametrize(
    ("algorithm", "check", "message"),
    [(NeverBootstraps, "delayed rewards", "rewarded a step later"), (NeedsEveryoneToAct, "turns", "while it waits")],
)
def test_an_actor_that_learns_nothing_is_found(algorithm, check, message):
    """Its first weights may choose rightly by chance, so several seeds are tried."""
    reports = (check_algorithm(algorithm, {"seed": seed}, checks=check) for seed in range(6))
    assert any(message in report.errors.get(check, "") for report in reports)


def test_plain_ppo_is_found_to_forget():
    """It does so in about half of the seeds."""
    reports = (check_algorithm(MAPPO, {"leak_coef": 0, "seed": seed}, checks="stays solved") for seed in range(10))
    assert any("of its decisions were right" in report.errors.get("stays solved", "") for report in reports)


@each_of(MADDPG, MASAC, IDQN, QMIX)
def test_values_without_bounds_are_found_to_run_away(algorithm):
    unguarded = {"bound_values": False, "policy_kwargs": {"layer_norm": False}}
    report = check_algorithm(algorithm, unguarded, checks="stays solved")
    assert "values have run away" in report.errors["stays solved"]


def test_values_are_also_checked_with_lstms():
    class Inflated(IDQN):
        def update(self, batch):
            super().update(batch._replace(rewards=batch.rewards + 1000))

    settings = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 8}}
    assert "values have run away" in check_algorithm(Inflated, settings, checks="stays solved").errors["stays solved"]


def test_never_learning_is_not_taken_for_forgetting():
    class NeverLearns(MAPPO):
        def update(self, batch):
            super().update(batch._replace(advantages=-batch.advantages))

    assert "did not solve" in check_algorithm(NeverLearns, checks="stays solved", effort=0.25).skipped["stays solved"]


def test_an_exception_that_stops_every_check_is_told_once():
    class Typo(FACMAC):
        def build_networks(self):
            self.policy.make_critcs()

    report = check_algorithm(Typo, verbose=False)
    assert list(report.errors) == ["optimizers"]
    assert "AttributeError in build_networks" in report.errors["optimizers"]
    assert not report.passed


def test_an_exception_outside_the_users_code_names_no_line():
    report = check_algorithm(FACMAC, {"gamma": 2}, checks="seeds", verbose=False)
    assert report.errors["seeds"].startswith("ValueError: gamma must be")


def test_settings_reach_the_algorithm():
    report = check_algorithm(FACMAC, {"learning_starts": 10_000}, checks="seeds", verbose=False)
    assert "No update was made" in report.errors["seeds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cls": "facmac"}, "must be a subclass"),
        ({"settings": {"gama": 0.5}}, "Did you mean 'gamma'"),
        ({"settings": [1]}, "must be a dict"),
        ({"checks": ["mask"]}, "Did you mean 'masks'"),
        ({"checks": []}, "names no check"),
        ({"effort": 0}, "effort must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_algorithm(**{"cls": FACMAC, **arguments})
