"""Playing a batch of whole episodes in the user's env."""
