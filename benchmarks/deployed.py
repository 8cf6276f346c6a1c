"""A deployed round, beside one of a stock Flower app that does the same job."""

import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from measuring import SYSTEMS, figures_from, print_table, print_targets

_SITES, _ROWS, _ROUNDS = 4, 2500, 4
_SYSTEMS = {"Stock Flower FedAvg app": "on_stock_flower.py", "fedweave deploy": "on_deployed.py"}


def _write_sites(fashion: Path, folder: Path) -> list[Path]:
    from fedweave.data.idx import read_idx

    rows, files = read_idx(fashion), [folder / f"{at}.npz" for at in range(_SITES)]
    for at, file in enumerate(files):
        own = slice(at * _ROWS, (at + 1) * _ROWS)
        np.savez(file, x=rows.x[own].reshape(_ROWS, -1).astype(np.float32) / 255, y=rows.targets.labels.codes[own])
    return files


def show(fashion: Path, repeats: int) -> None:
    with TemporaryDirectory() as folder:
        files = _write_sites(fashion, Path(folder))
        runs = [
            {name: figures_from(sys.executable, SYSTEMS / script, _ROUNDS, *files) for name, script in _SYSTEMS.items()}
            for _ in range(repeats)
        ]
    figures = {name: [median(run[name][key] for run in runs) for key in ("round", "own")] for name in _SYSTEMS}
    rows = ([name, *(f"{each:.2f} s" for each in own)] for name, own in figures.items())
    print_table(["System", "A round", "The app's own part of it"], rows)
    ratios = (ours / stock for stock, ours in zip(*figures.values(), strict=True))
    print_targets(
        (f"{what}, over the stock app's", f"{ratio:.3f}", "at most 1", ratio <= 1)
        for what, ratio in zip(("A deployed round", "fedweave's part of it"), ratios, strict=True)
    )
