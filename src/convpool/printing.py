"""Text that can be printed in any encoding, and that a terminal shows instead of obeying."""

import codecs
import sys

# The name of a handler for `str.encode` and text streams, like "strict" or "replace".
SPELL_OUT = "convpool-spell-out"
_STAND_INS = str.maketrans({"×": "x", "─": "-", "−": "-", "–": "-", "…": "...", "’": "'"})


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Our own signs become their likenesses in ASCII, and other characters become escapes."""
    if not isinstance(error, UnicodeEncodeError):
        raise error
    lacking = error.object[error.start : error.end].translate(_STAND_INS)
    return lacking.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error(SPELL_OUT, _spell_out)


def printable(text: str) -> str:
    """Spell out control characters but the line feed, and all that standard output cannot encode.

    Output that is redirected on Windows has an encoding such as cp1251, which lacks even ×.
    """
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, SPELL_OUT).decode(encoding)
