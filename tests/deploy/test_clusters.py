"""Heads of separate federations, each in a thread of its own."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from federations import Federated, assert_same_model, clinics, write_sites

from fedweave.deploy.joining import Joining
from support import fedweave

pytestmark = pytest.mark.usefixtures("elsewhere")

EXPERIMENT = """
rounds = 3
method = "fedavg"
data = { path = "all.csv", label = "outcome", client = "site", public = "s0.csv" }
network = { exchange_every = 2, lockstep = true }
clusters.north = { clients = ["s0", "s1"], mass = 2 }
clusters.south = { clients = ["s2", "s3"] }
"""


def run_both(options="", of_south=""):
    data, names = write_sites(clinics()), {"north": ("s0", "s1"), "south": ("s2", "s3")}
    Path("both.toml").write_text(EXPERIMENT)
    heads = {
        name: Federated(
            {site: data[site] for site in own},
            f"both.toml {options} --cluster {name} {of_south * (name == 'south')}",
            out=name,
        )
        for name, own in names.items()
    }
    posts = {name: each.post() for name, each in heads.items()}
    for name, other in ("north", "south"), ("south", "north"):
        posts[name].parties[other] = Joining(Path(name, "peers", other), heads[name].digest).party(
            head=heads[other].server
        )
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(heads, pool.map(lambda name: heads[name].run(posts[name], timeout=60), heads), strict=True))


@pytest.mark.parametrize("options", ["", "--set network.rule=craft", "--set clusters.south.model.hidden=[5]"])
def test_gossip_a_rule_and_distillation_are_as_simulated(options):
    results = run_both(options)
    fedweave(f"run both.toml {options} --out simulated")
    for name, result in results.items():
        assert result.history["heard"].to_list() == [None, 1, 1]
        assert_same_model(f"{name}/server/run", f"simulated/clusters/{name}")


@pytest.mark.filterwarnings("ignore::fedweave.ClientWarning", "ignore:left out")
def test_a_head_with_other_classes_is_not_mixed_in():
    for result in run_both(of_south="--classes well,worse").values():
        assert result.history["heard"].to_list() == [None, 0, 0]


def test_a_private_head_promises_nothing_of_its_neighbours_sites():
    private = "--set clusters.north.method.privacy={epsilon=8,delta=1e-3,clip=1,max_participations=3}"
    results = run_both(private)
    assert "of this cluster, and of no other" in str(results["north"].privacy) and results["south"].privacy is None
