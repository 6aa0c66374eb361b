"""Small tools that know nothing of RL: checks, text, files and threads."""
