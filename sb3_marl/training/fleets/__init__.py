"""Shared actors for other numbers of agents than they were trained with. Internal.

``stand_ins.py`` has the rule for which agents a model can serve. ``serving.py`` acts for them with the model as it is.
``resizing.py`` builds the model anew for training with them, from ``settings.py`` and ``weights.py``.
``set_sizes.py`` acts on a Sequence or a Graph of another size.
"""
