"""How a test breaks a job off, from one of its callbacks."""


class Crash(Exception):
    pass


def crash():
    raise Crash
