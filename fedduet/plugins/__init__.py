"""Finding methods, built in or the user's, and reading what they declare."""
