"""The protocol's parties, driven by an honest server and by one that cheats."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedweave.core.files import Journal
from fedweave.privacy.entropy import Stream
from fedweave.privacy.secure import uploads
from fedweave.privacy.secure.collector import Collector
from fedweave.privacy.secure.holder import KeyHolder
from fedweave.privacy.secure.sender import Sender
from fedweave.privacy.secure.terms import Terms
from fedweave.privacy.secure.wire import Keys, Refusal, digest, number, pack, unpack


class Parties:
    def __init__(self, holders=4, threshold=3, length=50, **terms):
        self.of_server, self.of_holders = Keys.generate(), [Keys.generate() for _ in range(holders)]
        self.of_clients = [Keys.generate() for _ in range(10)]
        usual = {"run": "a", "purpose": "updates", "length": length, "bound": 2.0, "least": 3, "most": 6}
        keys = {"server": self.of_server.public.hex(), "holders": [each.public.hex() for each in self.of_holders]}
        self.terms = Terms(**usual | terms, **keys, threshold=threshold)
        self.server = self.knowing_clients(Collector(self.terms.to_bytes(), self.of_server))
        self.holders = [self.holder(at) for at in range(holders)]
        self.values, self.trips = np.random.default_rng(0).uniform(-2, 2, (10, length)), {}

    def holder(self, at, journal=None):
        return self.knowing_clients(KeyHolder(self.terms.to_bytes(), self.of_holders[at], journal))

    def knowing_clients(self, party):
        for client, keys in enumerate(self.of_clients):
            party.register(client, keys.public)
        return party

    def upload(self, client, weight=1.0, **other_terms):
        terms = self.terms.model_copy(update=other_terms).model_dump_json().encode()
        return Sender(terms, client, self.of_clients[client]).upload(self.values[client], weight)

    def send(self, clients, weights=None):
        for client, weight in zip(clients, weights or [1.0] * len(clients), strict=True):
            self.trips[client] = digest(unpack(upload := self.upload(client, weight))[1])
            for holder, ticket in zip(self.holders, self.server.accept(upload), strict=True):
                holder.admit(ticket)

    def crafted(self, clients):
        """A proposal that an honest collector would not make."""
        return pack(*(pack(number(client), self.trips[client]) for client in clients))

    def approvals(self, proposal, among=None):
        return {at: self.holders[at].approve(proposal) for at in among or range(len(self.holders))}

    def total(self, clients, among=None):
        requests = self.server.requests(self.approvals(self.server.propose(clients), among))
        return self.server.unmask({at: self.holders[at].release(each) for at, each in requests.items()})


def tickets_of(upload):
    _, statement, signature, *envelopes = unpack(upload)
    return [pack(statement, signature, each) for each in envelopes]


def request(proposal, approvals, groups=(0,)):
    return pack(proposal, pack(*(approvals.get(at, b"") for at in range(4))), pack(*map(number, groups)))


@pytest.mark.parametrize(("holders", "threshold"), [(2, 2), (3, 2), (4, 3), (4, 4), (7, 4)])
def test_the_sum_is_right_with_any_holders_that_reach_the_threshold(holders, threshold):
    parties = Parties(holders, threshold)
    for among in list(combinations(range(holders), threshold))[:6]:
        parties.send([1, 4, 5, 7, 9])
        parties.server.drop([5])  # a client that dropped out after its upload
        error = parties.total([1, 4, 7, 9], among) - parties.values[[1, 4, 7, 9]].sum(0)
        assert abs(error).max() <= 4 / parties.terms.scale


def test_the_largest_sums_do_not_wrap_and_larger_values_are_cut():
    parties = Parties(length=2)
    parties.values[:] = 2, -1e9
    parties.send(range(6))
    np.testing.assert_allclose(parties.total(range(6)), [12, -12])


def test_a_holder_that_drops_out_after_approving_is_replaced_but_two_stop_the_sum():
    parties = Parties()
    parties.send([0, 1, 2])
    approvals = parties.approvals(parties.server.propose([0, 1, 2]))
    with pytest.raises(Refusal, match="2 key holders answer, and the sum needs 3"):
        parties.server.requests(approvals, among=[0, 1])
    first = parties.server.requests(approvals)
    with pytest.raises(Refusal, match="needs an answer from every"):
        parties.server.unmask({at: parties.holders[at].release(first[at]) for at in (1, 2, 3)})
    again = parties.server.requests(approvals, among=[1, 2, 3])
    total = parties.server.unmask({at: parties.holders[at].release(each) for at, each in again.items()})
    np.testing.assert_allclose(total, parties.values[:3].sum(0), atol=1e-7)


def assert_uniform(words):
    assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-6
    assert stats.kstest(words / 2**32, "uniform").pvalue > 1e-6


def test_the_servers_view_of_one_client_is_uniform_even_with_the_keys_of_two_holders():
    parties = Parties(length=50_000)
    parties.values[0] = 1.0
    first, second = (np.frombuffer(unpack(parties.upload(0))[0], "<u4") for _ in "ab")
    assert_uniform(first)
    assert_uniform(first - second)
    _, statement, _, *envelopes = unpack(upload := parties.upload(0))

    def without_masks_of(holders):
        keys, masks = {}, np.zeros(50_000, "<u4")
        for at in holders:
            context = bytes(unpack(statement)[0]) + number(at)
            opened = unpack(parties.of_holders[at].open(uploads.MASK_KEYS, envelopes[at], context))
            keys |= zip(parties.terms.groups_of(at), map(bytes, opened), strict=True)
        for key in keys.values():
            Stream(key).add_to(masks)
        return np.frombuffer(unpack(upload)[0], "<u4") - masks

    for pair in combinations(range(4), 2):
        assert_uniform(without_masks_of(pair))
    assert (without_masks_of([0, 1, 3]) == parties.terms.scale).all()


def test_the_clients_noise_adds_up_to_the_agreed_deviation_and_each_counts_its_own_turns():
    parties = Parties(length=100_000, deviation=5.0, honest=4, least=4, turns=1)
    parties.send(range(4))
    assert (parties.total(range(4)) - parties.values[:4].sum(0)).std() == pytest.approx(5.0, rel=0.015)
    with pytest.raises(Refusal, match="all 1 uploads that its budget allows"):
        Sender(parties.terms.to_bytes(), 0, parties.of_clients[0], uploads=1).upload(parties.values[0])


@pytest.mark.parametrize(
    ("clients", "reason"),
    [([0], "not 1"), ([0, 1], "needs 3 to 6 clients, not 2"), (range(7), "not 7"), ([0, 1, 1], "a client twice")],
)
def test_short_long_and_padded_batches_are_refused(clients, reason):
    parties = Parties()
    parties.send(range(7))
    for holder in parties.holders:
        with pytest.raises(Refusal, match=reason):
            holder.approve(parties.crafted(clients))


def test_overlapping_batches_are_refused_however_the_server_splits_the_holders():
    for count in range(5):
        for first in combinations(range(4), count):
            parties, approved = Parties(length=1), []
            parties.send(range(4))
            small, large = parties.crafted([0, 1, 2]), parties.crafted([0, 1, 2, 3])
            for at, holder in enumerate(parties.holders):
                chosen, other = (small, large) if at in first else (large, small)
                approved.append((chosen, holder.approve(chosen)))
                with pytest.raises(Refusal, match="already in another batch"):
                    holder.approve(other)
            released = set()
            for proposal in (small, large):
                approvals = {at: signature for at, (its, signature) in enumerate(approved) if its == proposal}
                for at, holder in enumerate(parties.holders):
                    try:
                        holder.release(request(proposal, approvals, parties.terms.groups_of(at)))
                        released.add(proposal)
                    except Refusal:
                        pass
            assert released == ({small} if count >= 3 else {large} if count <= 1 else set())


def test_a_holder_that_releases_without_having_approved_is_bound_as_well():
    parties = Parties()
    parties.send(range(4))
    approvals = parties.approvals(proposal := parties.crafted([0, 1, 2]), [1, 2, 3])
    parties.holders[0].release(request(proposal, approvals))
    with pytest.raises(Refusal, match="already in another batch"):
        parties.holders[0].approve(parties.crafted([0, 1, 2, 3]))


def test_a_replayed_upload_is_refused_even_after_a_restart_but_the_same_batch_may_be_asked_again(tmp_path):
    parties = Parties()
    parties.holders[0] = parties.holder(0, Journal(tmp_path / "trips"))
    parties.send([1, 2])
    parties.trips[0] = digest(unpack(old := parties.upload(0))[1])
    for holder, ticket in zip(parties.holders, parties.server.accept(old), strict=True):
        holder.admit(ticket)
    approval = parties.holders[0].approve(parties.crafted([0, 1, 2]))
    assert parties.holders[0].approve(parties.crafted([2, 0, 1])) == approval
    with pytest.raises(Refusal, match="is a replay"):
        parties.server.accept(old)
    with (tmp_path / "trips").open("ab") as file:
        file.write(b'["half a li')
    parties.holders[0] = restarted = parties.holder(0, Journal(tmp_path / "trips"))
    restarted.admit(tickets_of(old)[0])
    parties.send([3, 4])
    with pytest.raises(Refusal, match="already in another batch"):
        restarted.approve(parties.crafted([0, 3, 4]))


def test_a_holder_whose_journal_fails_answers_nothing(tmp_path):
    parties = Parties()
    parties.holders[0] = parties.holder(0, Journal(tmp_path / "trips"))
    parties.send(range(3))
    (tmp_path / "trips").mkdir()
    for _ in range(2):
        with pytest.raises(OSError, match="cannot write"):
            parties.holders[0].approve(parties.crafted(range(3)))


@pytest.mark.parametrize("change", [{"run": "b"}, {"purpose": "losses"}, {"least": 4}, {"bound": 3.0}, {"turns": 9}])
def test_an_upload_under_any_other_terms_is_refused(change):
    parties = Parties()
    upload = parties.upload(0, **change)
    for receive, message in ((parties.server.accept, upload), (parties.holders[0].admit, tickets_of(upload)[0])):
        with pytest.raises(Refusal, match="another run, purpose or terms"):
            receive(message)


def test_forged_uploads_are_refused():
    parties = Parties()
    terms, holder = parties.terms.to_bytes(), parties.holders[0]
    for client, reason in ((0, "forged"), (77, "not registered")):
        with pytest.raises(Refusal, match=reason):
            holder.admit(tickets_of(Sender(terms, client, Keys.generate()).upload(parties.values[0]))[0])
    with pytest.raises(Refusal, match="registered with another key"):
        holder.register(0, Keys.generate().public)
    with pytest.raises(Refusal, match="not the one that client 0 signed"):
        holder.admit(tickets_of(parties.upload(0))[1])
    parties.send([1, 2])
    parties.trips[0] = bytes(32)
    with pytest.raises(Refusal, match="client 0 that was not admitted"):
        holder.approve(parties.crafted([0, 1, 2]))


def test_a_colluding_client_cannot_pass_off_anothers_masks_as_its_own():
    parties = Parties()
    vector, _, _, *envelopes = unpack(parties.upload(0))
    statement = uploads.statement_of(uploads.new_header(parties.terms, 1, 1.0), vector, envelopes)
    with pytest.raises(Refusal, match="does not open"):
        parties.holders[0].admit(pack(statement, parties.of_clients[1].sign(uploads.UPLOAD, statement), envelopes[0]))


def test_forged_borrowed_and_too_few_approvals_release_nothing():
    parties = Parties()
    parties.send(range(6))
    proposal, other = parties.crafted([0, 1, 2]), parties.approvals(parties.crafted([3, 4, 5]))
    good, batch = (
        parties.approvals(proposal, [0, 1]),
        uploads.batch_digest(parties.terms, [parties.trips[at] for at in range(3)]),
    )
    forged = parties.of_server.sign(uploads.APPROVAL, batch)
    for extra, reason in ((b"", "has 2 approvals"), (good[0], "forged"), (other[2], "forged"), (forged, "forged")):
        with pytest.raises(Refusal, match=reason):
            parties.holders[0].release(request(proposal, good | {2: extra}))
    for groups in ([5], [0, 0]):
        with pytest.raises(Refusal, match="not in, or for one twice"):
            parties.holders[0].release(request(proposal, parties.approvals(proposal), groups))


@pytest.mark.parametrize("weight", [0.0, 1e-9, -1.0, 1.5, float("nan")])
def test_weights_that_would_defeat_the_rule_are_refused(weight):
    with pytest.raises(Refusal, match="weight must lie from"):
        Parties().send([0], [weight])


def test_a_batch_that_one_upload_dominates_is_refused_until_another_joins():
    parties = Parties()
    parties.send(range(4), [1.0, 0.4, 0.4, 0.2])
    with pytest.raises(Refusal, match="over half of the batch's weight"):
        parties.holders[0].approve(parties.crafted([0, 1, 2]))
    np.testing.assert_allclose(parties.total([0, 1, 2, 3]), parties.values[:4].sum(0), atol=1e-7)


def _exchange():
    parties = Parties(length=3)
    parties.send([1, 2, 3])
    requests = parties.server.requests(parties.approvals(proposal := parties.server.propose([1, 2, 3])))
    answers, upload = {at: parties.holders[at].release(each) for at, each in requests.items()}, parties.upload(0)
    return [
        (parties.server.accept, upload),
        (parties.holders[0].admit, tickets_of(upload)[0]),
        (parties.holders[0].approve, proposal),
        (lambda changed: parties.server.unmask(answers | {0: changed}), answers[0]),
    ]


@settings(max_examples=300)
@given(st.sampled_from(_exchange()), st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_any_damage_to_a_message_is_refused(step, where, flip):
    receive, message = step
    at, changed = int(where * len(message)), bytearray(message)
    changed[at] ^= flip
    with pytest.raises(Refusal):
        receive(bytes(changed if flip else changed[:at]))


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ({"threshold": 2}, "over half"),
        ({"least": 2}, "greater than or equal to 3"),
        ({"bound": 1e9}, "do not fit in 32 bits"),
        ({"deviation": 1e-9}, "the guarantee needs 4"),
        ({"deviation": 1.0, "honest": 4}, "honest ≤ least"),
    ],
)
def test_unsound_terms_are_refused(terms, reason):
    with pytest.raises(ValueError, match=reason):
        Parties(**terms)
