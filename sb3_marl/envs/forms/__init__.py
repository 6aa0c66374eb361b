"""The forms in which people write envs, each with an adapter to PettingZoo's parallel API. Internal.

``detect.read_form`` is the one place that chooses among them.
"""
