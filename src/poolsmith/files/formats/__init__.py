"""One adapter for each family of files. Its own library says what a file means."""
