"""Finds where the training thread's time goes outside its loader, and how the script's memory grows."""
