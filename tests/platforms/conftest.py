# It downloads other Pythons and takes minutes, so `make platforms` names this file.
collect_ignore = ["test_elsewhere.py"]
