"""The error and the warning that gradsight raises on purpose."""


class GradsightError(Exception):
    """Bad input, or a request that cannot be met. The message says what, where, and what to do."""


class GradsightWarning(UserWarning):
    """A result that stands, but that the user should read with care."""


def first_sentence(error: Exception) -> str:
    """The start of another library's error, to quote inside a message of ours."""
    return " ".join(str(error).split()).split(". ")[0].rstrip(".")
