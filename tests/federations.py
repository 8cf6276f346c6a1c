"""Federations for tests: with their parties in this process, or as the real programs."""

import shlex
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import polars as pl
import safetensors.torch
import torch

from fedweave.deploy.app import App
from fedweave.deploy.joining import Joining
from fedweave.deploy.mail import Patience, Unanswered
from fedweave.deploy.protocol import read_letter
from fedweave.deploy.serving import Serving
from support import fedweave, patients

# As the namespace's root, nginx would look for the user nobody.
AS_A_USER = "unshare", "--map-user=1", "--map-group=1"
TABLE = "--label outcome --client site"


class Direct:
    """A post that hands each letter straight to its party. `meddle` may change a reply, or raise `Unanswered`."""

    def __init__(self, parties):
        self.parties, self.absent, self.letters = parties, set(), []
        self.meddle = lambda name, letter, reply: reply

    def online(self):
        return self.parties.keys() - self.absent

    def send(self, name, parts, insists, largest):
        future, letter = Future(), read_letter(parts)
        if name in self.online():
            reply = read_letter(self.parties[name].answer(parts))
            self.letters.append((name, letter, reply))
            try:
                if (reply := self.meddle(name, letter, reply)) is not None:
                    future.set_result(reply if isinstance(reply, dict) else reply.parts())
            except Unanswered as error:
                future.set_exception(error)
        return future

    def replies(self, kind):
        return [reply for _, letter, reply in self.letters if type(letter) is kind]


def write_sites(table, folder=Path()):
    """The whole table as all.csv, and each site's own rows, which do not say whose they are."""
    table.write_csv(folder / "all.csv")
    for (site,), rows in table.partition_by("site", as_dict=True, include_key=False).items():
        rows.write_csv(folder / f"{site}.csv")
    return {site: str(folder / f"{site}.csv") for site in table["site"].unique().sort()}


def clinics(count=4, rows=160):
    table = patients(rows)
    return table.with_columns(site=pl.Series([f"s{at * at % 17 % count}" for at in range(rows)]))


class Federated:
    """Prepared through the command line. Secure sums need parties with keys of their own."""

    def __init__(self, data, options=TABLE, holders=0, out="federation", port=8443):
        self.data, self.folder = data, Path(out)
        self.holders = [f"holder{at}" for at in range(holders)]
        self.keys = {name: self.folder.with_name(f"{out}-{name}") for name in (*data, *self.holders) if holders}
        for name, folder in self.keys.items():
            fedweave(f"deploy keys {name} --out {folder}")
        named = [
            f"--{'site' if name in data else 'holder'} {self.keys.get(name, name)}" for name in (*data, *self.holders)
        ]
        fedweave(f"deploy prepare {options} --address 127.0.0.1:{port} {' '.join(named)} --out {out}")
        self.server, self.out = self.folder / "server", self.folder / "server" / "run"
        self.digest = App(self.server / "app").digest

    def folder_of(self, name):
        return self.folder / ("sites" if name in self.data else "holders") / name.lower()

    def party(self, name, *assignments):
        return Joining(self.folder_of(name), self.digest, self.keys.get(name)).party(
            self.data.get(name), None, assignments
        )

    def post(self):
        return Direct({name: self.party(name) for name in (*self.data, *self.holders)})

    def run(self, post=None, on_round=None, rounds=None, out=None, **patience):
        run = Serving(self.server, out, rounds).run_over(post or self.post(), Patience(grace=0, **patience), print)
        run.train(on_round)
        return run.result

    def serve(self, options=""):
        return Started(f"deploy serve {self.server} {options}", f"{self.folder}-server")

    def join(self, name):
        given = {"data": self.data.get(name), "keys": self.keys.get(name), "approve": self.digest}
        options = " ".join(f"--{key} {value}" for key, value in given.items() if value)
        return Started(f"deploy join {self.folder_of(name)} {options}", name)


class Started(subprocess.Popen):
    """The command line in a process of its own."""

    def __init__(self, line, name):
        self.log = Path(f"{name}.log")
        with self.log.open("w") as log:
            super().__init__([*AS_A_USER, sys.executable, "-m", "fedweave", *shlex.split(line)], stdout=log, stderr=log)

    @property
    def said(self):
        return self.log.read_text()

    def until(self, text, seconds=300):
        deadline = time.monotonic() + seconds
        while text not in self.said:
            assert time.monotonic() < deadline and (self.poll() is None or text in self.said), self.said
            time.sleep(0.05)

    def ends(self, code=0):
        assert self.wait(300) == code, self.said


def weights_in(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def assert_same_model(folder, other, tolerance=1e-5):
    torch.testing.assert_close(weights_in(folder), weights_in(other), rtol=tolerance, atol=tolerance)
