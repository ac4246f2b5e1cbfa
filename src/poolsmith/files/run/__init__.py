"""`poolsmith run`: one operator, from files to files."""
