"""Files as text."""

from charset_normalizer import from_bytes

_USUAL = ["utf_8", "utf_16", "cp1252"]
_ANY_CONTENT = 10.0  # by default, text that is mostly digits and signs may be taken for no text at all


def text_of(content: bytes, encoding: str | None = None) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, or Western Windows text, unless `encoding` names another."""
    tried = [encoding] if encoding else _USUAL
    match = from_bytes(content, cp_isolation=tried, threshold=_ANY_CONTENT, preemptive_behaviour=False).best()
    if match is None:
        raise ValueError(f"this is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}; save it as UTF-8")
    return str(match)
