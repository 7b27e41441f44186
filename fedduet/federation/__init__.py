"""The task, round and client loop, and what a method needs in order to take part in it."""
