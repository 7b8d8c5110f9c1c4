"""Users' text on its way to a terminal."""

import unicodedata


def printable(text: object) -> str:
    """`text` on one line, with control characters, direction overrides and lone surrogates spelled out."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") else character
        for character in str(text)
    )
