from tests.envs.test_vector_envs import FourValues  # noqa: F401
