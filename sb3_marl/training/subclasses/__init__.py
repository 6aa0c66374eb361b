"""What lets a user's subclass of an algorithm have settings and attributes of its own, and be saved and loaded."""
