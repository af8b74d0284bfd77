import os


def X(c):
    return c in os.environ.get("X", "")
