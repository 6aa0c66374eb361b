"""Gymnasium's Sequence and Graph spaces, whose values vary in size. Internal.

``sizes.py`` gives each such space a largest size. ``padding.py`` pads its values to that, and they are entities from
there on. As in ``layouts.py``, an error is the end of a sentence that the caller begins.
"""
