"""What all algorithms share, on top of SB3's base classes. Internal."""
