"""The tasks of Lowe et al. (2017), with mpe2's names, arguments, defaults and numbers. Internal."""
