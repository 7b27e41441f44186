"""One module per method. Modules that start with an underscore hold parts that methods share."""
