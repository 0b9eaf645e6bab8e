"""The errors that a user is told of, without a traceback."""

from condormeter.text import Hint, Words, spell


class CondormeterError(Exception):
    """Its message names the cause and, where there is one, the fix."""

    def __init__(self, words: Words = "") -> None:
        super().__init__(spell(words))
        self.words = words


class NotFoundError(CondormeterError):
    pass


class ParameterError(CondormeterError):
    """A report's parameter makes no sense. On the command line it is a flag."""

    def __init__(self, parameter: str, words: Words, value: object = None, *, is_argument: bool = False) -> None:
        given = "" if value is None else f" {value}"
        flag = "" if is_argument else f"--{parameter.replace('_', '-')}{given}:"
        super().__init__([Hint(flag, f"{parameter}{given}:"), words])
        self.parameter = parameter
