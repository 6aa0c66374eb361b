"""The insides of the envs that tests reach."""

from sb3_marl.tasks import learning_rates


def report_state(task):
    """Have a batched task put its global state into its observations."""
    task._report_state(True)


def jaxmarl_episodes(env):
    """Each copy's random key and JaxMARL's state, in arrays that a test may change."""
    return env.unwrapped._episodes


def classifier_loss_and_gradient(parameters, images, labels):
    return learning_rates._cross_entropy(parameters, images, labels)


def redraw_rware_grid(warehouse):
    warehouse._recalc_grid()
