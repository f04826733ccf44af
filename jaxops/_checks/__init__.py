"""What every family of operations calls first: checks of arguments, ids and types."""
