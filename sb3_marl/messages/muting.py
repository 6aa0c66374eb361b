"""Lost messages, for a user who wants to see how a trained team does without some or all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sb3_marl.utils.validation import check_number

#: The share of messages that are lost outside training.
imposed_loss_rate: ContextVar[float] = ContextVar("imposed_loss_rate", default=0.0)


@contextmanager
def losing_messages(rate: float = 1.0) -> Iterator[None]:
    """Within this block, models lose messages when they act, as in ``predict`` and ``evaluate_agents``.

    A model that learns loses its own ``message_loss`` instead.

    :param rate: the probability that one agent misses another's message. 1 mutes all.
    """
    token = imposed_loss_rate.set(check_number("rate", rate, high=1.0))
    try:
        yield
    finally:
        imposed_loss_rate.reset(token)
