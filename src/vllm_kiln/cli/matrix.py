"""`matrix`."""


def matrix() -> None:
    raise NotImplementedError
