"""How the stages tell the command line what they are doing."""


class Reporter:
    """Says nothing; the command line overrides it."""

    def step(self, text: str) -> None:
        """A stage begins."""

    def warn(self, text: str) -> None:
        """Something that the user should know, and that does not stop the work."""

    def advance(self, what: str, done: int, total: int, seconds_left: float | None) -> None:
        """`done` of `total` pieces of a long stage are finished."""
