"""Scripts that build the manual. They are no part of the installed package."""
