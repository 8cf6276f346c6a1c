"""Files as text."""

from typing import Any


def text_of(content: bytes, encoding: str | None = None) -> str:
    """By its byte-order mark, or else as UTF-8, or else as Western Windows text, unless `encoding` names another."""
    return _decoded(content, encoding).unicode_markup


def as_utf8(content: bytes, encoding: str | None = None) -> bytes:
    """`text_of`, for a reader that takes bytes. A large file that is UTF-8 already is not copied."""
    decoded = _decoded(content, encoding)
    return decoded.markup if decoded.original_encoding == "utf-8" else decoded.unicode_markup.encode()


def _decoded(content: bytes, encoding: str | None) -> Any:
    from bs4.dammit import UnicodeDammit  # which tries them in order; guessers take some UTF-8 for Windows text

    tried = [encoding] if encoding else ["utf-8", "cp1252"]
    decoded = UnicodeDammit(content or b"\n", tried[: bool(encoding)], user_encodings=tried)
    if decoded.original_encoding not in (*tried, decoded.detector.sniffed_encoding):
        raise ValueError(f"this is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}; save it as UTF-8")
    return decoded
