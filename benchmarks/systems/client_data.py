"""The workloads' rows, and how they are dealt to clients. Without a file, rows of the same shape are made up."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from networks import CHARACTERS, LANGUAGE_MODEL

FASHION = Path(os.environ.get("BENCHMARK_FASHION", "/usr/share/datasets/fashion-mnist"))
CIFAR, PACS, TEXT = (os.environ.get(f"BENCHMARK_{name}") for name in ("CIFAR", "PACS", "TEXT"))

Pair = tuple[torch.Tensor, torch.Tensor]
Clients = tuple[list[Pair], list[Pair]]
"""Each client's training rows, and its test rows."""

_PACS_ROWS = (2048, 2344, 1670)  # art, cartoons and photos
_PACS_SHARE = 0.125  # a tenth of the rows then train
_GPT2_TOKENS = 50_257


def fashion_mnist() -> Pair:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header)

    x = np.concatenate([read(f"{part}-images-idx3-ubyte.gz", 16) for part in ("train", "t10k")])
    y = np.concatenate([read(f"{part}-labels-idx1-ubyte.gz", 8) for part in ("train", "t10k")])
    return (torch.tensor(x).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, torch.tensor(y).long()


def cifar10_subset() -> Pair:
    if CIFAR:
        with np.load(CIFAR) as file:
            x, y = torch.tensor(file["x"][:20_000]), torch.tensor(file["y"][:20_000])
    else:  # the same arithmetic, though nothing can be learnt
        x = torch.randint(256, (20_000, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        y = torch.arange(20_000) % 10
    return (x.permute(0, 3, 1, 2).contiguous() / 255 - 0.47) / 0.25, y.long()


def made_up(rows: int, shape: tuple[int, ...], classes: int) -> Pair:
    """Noise around a level for each class and channel, so that there is something to learn."""
    random, y = torch.Generator().manual_seed(0), torch.arange(rows) % classes
    levels = 0.3 * torch.randn(classes, shape[0], *[1] * (len(shape) - 1), generator=random)
    return torch.randn(rows, *shape, generator=random).add_(levels[y]), y


def dirichlet_clients(data: Pair, clients: int, alpha: float = 0.1, least: int = 20) -> Clients:
    """Label-skewed clients of uneven size, each with at least `least` samples, split 80/20."""
    _, y = data
    rng = np.random.default_rng(0)
    held: list[list[int]] = [[] for _ in range(clients)]
    for label in y.unique().tolist():
        rows = rng.permutation(np.flatnonzero(y.numpy() == label))
        cuts = (np.cumsum(rng.dirichlet([alpha] * clients)) * len(rows)).astype(int)[:-1]
        for mine, share in zip(held, np.split(rows, cuts), strict=True):
            mine.extend(share.tolist())
    for mine in held:
        while len(mine) < least:
            donor = max(held, key=len)
            take = least - len(mine)
            mine.extend(donor[-take:])
            del donor[-take:]
    return _dealt(data, [rng.permutation(mine) for mine in held])


def lognormal_clients(data: Pair, clients: int, sigma: float) -> Clients:
    """Rows dealt at random, to clients of log-normal sizes. A `sigma` of 0 makes them equal."""
    rng, rows = np.random.default_rng(0), len(data[1])
    return _dealt(data, np.split(rng.permutation(rows), _cuts(rows, clients, sigma)))


def pacs_domains() -> Clients:
    """A client for each of three domains, with a fixed share of its rows."""
    rng = np.random.default_rng(0)
    if PACS:
        with np.load(PACS) as file:
            x, y, domains = file["x"], file["y"], file["domain"]
    else:
        domains = np.repeat(range(3), _PACS_ROWS)
        x, y = rng.integers(256, size=(len(domains), 64, 64, 3), dtype=np.uint8), np.arange(len(domains)) % 7
    images = (torch.tensor(x).permute(0, 3, 1, 2).contiguous() / 255 - 0.7) / 0.3
    shuffle = np.random.default_rng(1).permutation
    held = [shuffle(np.flatnonzero(domains == domain)) for domain in range(3)]
    return _dealt((images, torch.tensor(y).long()), [rows[: int(_PACS_SHARE * len(rows))] for rows in held])


def character_clients(length: int, clients: int = 200, rows: int = 10_000) -> Clients:
    """Each client has a stretch of the text. A row is `length` characters, and its label the next one."""
    if TEXT:
        codes = np.unique(np.frombuffer(Path(TEXT).read_bytes(), np.uint8), return_inverse=True)[1] % CHARACTERS
    else:
        codes = _made_up_text(CHARACTERS, rows * (length + 1))
    windows = _windows(codes, rows, length + 1)
    return _dealt((windows[:, :-1], windows[:, -1]), np.split(np.arange(rows), _cuts(rows, clients, 0.5)))


def token_clients(length: int = 64, clients: int = 40, each: int = 8) -> Clients:
    """Equal clients, whose rows are `length` of GPT-2's tokens, each labelled with the next."""
    rows = clients * each
    if TEXT:
        from transformers import AutoTokenizer

        text = Path(TEXT).read_text(encoding="utf-8")
        codes = np.array(AutoTokenizer.from_pretrained(LANGUAGE_MODEL).encode(text, verbose=False))
    else:
        codes = _made_up_text(_GPT2_TOKENS, rows * (length + 1))
    windows = _windows(codes, rows, length + 1)
    return _dealt((windows[:, :-1], windows[:, 1:]), np.split(np.arange(rows), clients))


def _made_up_text(symbols: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).zipf(1.3, length) % symbols


def _windows(codes: np.ndarray, rows: int, length: int) -> torch.Tensor:
    """Spread evenly over the text."""
    if len(codes) < length:
        raise ValueError(f"the text has {len(codes)} symbols, and a row needs {length}")
    starts = np.linspace(0, len(codes) - length, rows).astype(int)
    return torch.tensor(codes[starts[:, None] + np.arange(length)]).long()


def _cuts(rows: int, clients: int, sigma: float, least: int = 3) -> np.ndarray:
    shares = np.random.default_rng(0).lognormal(0, sigma, clients)
    return np.cumsum(least + shares / shares.sum() * (rows - least * clients)).round().astype(int)[:-1]


def _dealt(data: Pair, held: list[np.ndarray]) -> Clients:
    """Four fifths of each client's rows train."""
    (x, y), train, test = data, [], []
    for mine in held:
        rows, cut = torch.tensor(mine), int(0.8 * len(mine))
        train.append((x[rows[:cut]], y[rows[:cut]]))
        test.append((x[rows[cut:]], y[rows[cut:]]))
    return train, test
