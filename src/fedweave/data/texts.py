"""Text as rows of tokens."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedweave.core.batches import PADDING
from fedweave.core.memory import require_memory
from fedweave.core.text import text_of
from fedweave.data.names import categories_of, owners_of
from fedweave.data.samples import Categories, Samples, Targets
from fedweave.data.settings import DataSettings

_NONE = -1
_SPEAKER = re.compile(r"\s*([^\s:][^:]{0,59}):(?:\s+(.*))?")
_MEMORY_PER_BYTE = 24  # a character becomes an input and a target of 8 bytes each


class Texts(NamedTuple):
    """Rows of characters' code points, or of a tokenizer's ids, filled up with -1."""

    codes: np.ndarray
    tokenizer: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape


@dataclass(frozen=True)
class TextEncoding:
    """Without a tokenizer, id 0 is padding or a character that no training row has."""

    form: ClassVar[str] = "text"
    characters: str | None
    tokenizer: str | None
    vocabulary: int

    @classmethod
    def latin(cls) -> Self:
        """The first 256 characters of Unicode."""
        return cls("".join(map(chr, range(256))), None, 257)

    @classmethod
    def fit(cls, texts: Texts, rows: np.ndarray) -> Self:
        if texts.tokenizer:
            return cls(None, texts.tokenizer, _tokenizer(texts.tokenizer).get_vocab_size())
        seen = np.flatnonzero(np.bincount(texts.codes[rows].ravel() - _NONE)[1:])
        return cls("".join(map(chr, seen)), None, len(seen) + 1)

    def __call__(self, texts: Texts, rows: np.ndarray | None = None) -> Tensor:
        codes = texts.codes if rows is None else texts.codes[rows]
        if self.characters is None:
            return torch.from_numpy(np.maximum(codes, 0).astype(np.int64))
        known = _code_points(self.characters)
        ids = np.zeros(max(codes.max(), known.max(initial=0)) + 2, np.int64)  # the last is where -1 leads
        ids[known] = np.arange(1, len(known) + 1)
        return torch.from_numpy(ids[codes])

    def shifted(self, texts: Texts, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The inputs, and for each position the token that follows."""
        ids, is_padding = self(texts, rows), torch.from_numpy(texts.codes[rows, 1:] == _NONE)
        return ids[:, :-1].contiguous(), ids[:, 1:].masked_fill(is_padding, PADDING)

    def token(self, id_: int) -> str:
        if self.tokenizer:
            return _tokenizer(self.tokenizer).decode([id_])
        return (self.characters or "")[id_ - 1 : id_]


def read_speeches(files: Sequence[Path], data: DataSettings) -> Samples:
    """One file in which speakers take turns, or a file for each."""
    data.refuse("plain text has no columns", "client", "domain", "features", "text")
    require_memory(_MEMORY_PER_BYTE * sum(file.stat().st_size for file in files))
    texts = [lines_of(file, data) for file in files]
    if owners := owners_of(files):
        speeches = [(owner, "\n".join(lines)) for owner, lines in zip(owners, texts, strict=True)]
    elif not (speeches := _speeches(lines := [line for each in texts for line in (*each, "")])):
        return running_texts(["\n".join(lines).strip()], None, None, data)
    speakers = categories_of([speaker for speaker, _ in speeches], "the speakers", data.match_case)
    return running_texts([text for _, text in speeches], speakers, None, data)


def lines_of(file: Path, data: DataSettings) -> list[str]:
    return [line.rstrip() for line in text_of(file.read_bytes(), data.encoding).splitlines()]


def _speeches(lines: list[str]) -> list[tuple[str, str]]:
    """A speech starts with `NAME:`, after an empty line as in a play or on most lines as in a transcript."""
    headings = [_SPEAKER.fullmatch(line) for line in lines]
    is_transcript = 2 * sum(bool(each and each[2]) for each in headings) > sum(map(bool, lines))
    openings = [at for at, line in enumerate(lines) if line and (is_transcript or not at or not lines[at - 1])]
    starts = {at: heading for at in openings if (heading := headings[at])}
    if 2 * len(starts) <= len(openings):
        return []
    return [
        (heading[1], "\n".join(filter(None, [heading[2], *lines[at + 1 : end]])))
        for (at, heading), end in zip(starts.items(), [*list(starts)[1:], len(lines)], strict=True)
    ]


def running_texts(
    texts: Sequence[str], owners: Categories | None, domains: Categories | None, data: DataSettings
) -> Samples:
    """Each client's texts are joined, and cut into rows that share no target."""
    if data.task not in (None, "next-token"):
        raise ValueError(f"this text has no labels, so the task cannot be {data.task}; for a table, give --label")
    keys = np.stack([each.codes if each else np.zeros(len(texts), np.int64) for each in (owners, domains)], 1)
    joined: dict[tuple[int, int], list[str]] = {}
    for key, text in zip(map(tuple, keys.tolist()), texts, strict=True):
        joined.setdefault(key, []).extend([text] if text else [])
    rows = [
        _windows(codes, data.context) for codes in _tokenised(list(map("\n".join, joined.values())), data.tokenizer)
    ]
    codes, of_rows = np.concatenate(rows), np.repeat(np.array(list(joined)), list(map(len, rows)), 0)
    if not len(codes):
        raise ValueError("there is no text")
    groups = (each and each._replace(codes=own) for each, own in zip((owners, domains), of_rows.T, strict=True))
    return Samples(Texts(codes, data.tokenizer), Targets.of_tokens(len(codes)), *groups)


def labelled_texts(texts: Sequence[str], data: DataSettings) -> Texts:
    """Each text's first tokens, with the padding in front, since a recurrent model answers from its last step."""
    require_memory(12 * len(texts) * data.context)
    rows = np.full((len(texts), data.context), _NONE, np.int32)
    for row, codes in zip(rows, _tokenised(texts, data.tokenizer), strict=True):
        row[max(data.context - len(codes), 0) :] = codes[: data.context]
    return Texts(rows, data.tokenizer)


def prompts(texts: Sequence[str], data: DataSettings) -> tuple[Texts, np.ndarray]:
    """Each text's last tokens, and the place of the very last."""
    rows, ends = np.full((len(texts), data.context), _NONE, np.int32), []
    for row, codes in zip(rows, _tokenised(texts, data.tokenizer), strict=True):
        row[: len(codes)] = codes[-data.context :]
        ends.append(max(min(len(codes), data.context) - 1, 0))
    return Texts(rows, data.tokenizer), np.array(ends)


def _windows(codes: np.ndarray, context: int) -> np.ndarray:
    count = -(-(len(codes) - 1) // context)
    if count <= 0:
        return np.empty((0, context + 1), np.int32)
    padded = np.pad(codes, (0, count * context + 1 - len(codes)), constant_values=_NONE)
    return np.lib.stride_tricks.sliding_window_view(padded, context + 1)[::context]


def _tokenised(texts: Sequence[str], tokenizer: str | None) -> list[np.ndarray]:
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    if not tokenizer:
        return list(map(_code_points, texts))
    return [
        np.array(each.ids, np.int32) for each in _tokenizer(tokenizer).encode_batch(texts, add_special_tokens=False)
    ]


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), "<i4")


@cache
def _tokenizer(name: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ValueError("data.tokenizer needs its package: pip install tokenizers") from error
    try:
        tokenizer = Tokenizer.from_file(name) if name.lower().endswith(".json") else Tokenizer.from_pretrained(name)
    except Exception as error:  # its errors are of no narrower class
        raise ValueError(f"cannot get the tokenizer {name}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
