"""One family a file. Each defines a `FAMILY`, and none imports another."""
