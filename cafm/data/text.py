"""One spelling for text that looks the same, so that a caption and a prompt give the same tokens."""

import unicodedata

# No-break spaces come from web pages, byte-order marks from joined files, and NUL from fixed-width exports.
INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\ufeff": None, "\0": None})


def plain_text(text: str) -> str:
    """Normalize spaces, strip the ends, and join accents to their letters, which macOS keeps apart."""
    return unicodedata.normalize("NFC", text.translate(INVISIBLE)).strip()
