"""The public functions and operators, and the intake of users' arrays."""
