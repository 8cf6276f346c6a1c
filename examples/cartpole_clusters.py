"""Three clusters of CartPole agents, each with an algorithm and a network of its own, that share their policies.

Weights cannot pass between different networks, so the heads publish their action probabilities for some shared
observations, and distil each other's. It needs Gymnasium: pip install gymnasium
"""

import argparse
from statistics import fmean

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fedweave as fw

STEPS = 200
"""The longest episode, and so the best return."""
AGENTS = 4


@torch.no_grad()
def play(policy: nn.Module, random: np.random.Generator, explores: bool = True) -> tuple[Tensor, Tensor]:
    """One episode's observations and actions. Its return is their number."""
    world = gymnasium.make("CartPole-v1", max_episode_steps=STEPS)
    observation, _ = world.reset(seed=int(random.integers(2**31)))
    seen, taken, is_over = [], [], False
    while not is_over:
        seen.append(torch.from_numpy(observation))
        taken.append(int((policy(seen[-1]).numpy() + explores * random.gumbel(size=2)).argmax()))
        observation, _, fell, timed_out, _ = world.step(taken[-1])
        is_over = fell or timed_out
    return torch.stack(seen), torch.tensor(taken)


def reinforce(policy: nn.Module, work: fw.Workspace) -> None:
    """Makes the actions likelier after which the pole stayed up for long."""
    random = work.random("episodes")
    seen, taken = zip(*(play(policy, random) for _ in range(2)), strict=True)
    to_go = torch.cat([1 - 0.97 ** torch.arange(len(each), 0, -1) for each in taken])
    surprise = F.cross_entropy(policy(torch.cat(seen)), torch.cat(taken), reduction="none")
    (surprise * (to_go - to_go.mean()) / (to_go.std() + 1e-6)).mean().backward()
    torch.optim.SGD(policy.parameters(), lr=1.0).step()


def imitate_the_best(policy: nn.Module, work: fw.Workspace) -> None:
    """The cross-entropy method: learn the actions of the longest of a few episodes."""
    random, optimizer = work.random("episodes"), torch.optim.SGD(policy.parameters(), lr=0.5)
    seen, taken = max((play(policy, random) for _ in range(5)), key=lambda episode: len(episode[1]))
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(policy(seen), taken).backward()
        optimizer.step()


def evolve(policy: nn.Module, work: fw.Workspace) -> None:
    """An evolution strategy, with no gradient: of two opposite changes to the weights, move toward the better."""
    random, weights = work.random("mutation"), parameters_to_vector(policy.parameters()).detach()
    change, returns = 1.0 * torch.from_numpy(random.standard_normal(len(weights), np.float32)), []
    start = random.integers(2**31)  # the same for both, so that only the change differs
    for sign in (1, -1):
        vector_to_parameters(weights + sign * change, policy.parameters())
        returns.append(len(play(policy, np.random.default_rng(start))[1]))
    vector_to_parameters(weights + 3 * change * (returns[0] - returns[1]) / sum(returns), policy.parameters())


def mean_return(policy: nn.Module) -> float:
    random = np.random.default_rng(12345)
    return fmean(len(play(policy, random)[1]) for _ in range(20))


def train(rounds: int, seed: int, shares: bool) -> dict[str, float]:
    """Each cluster's mean return at the end."""
    torch.manual_seed(seed)
    observations = torch.randn(512, 4) * torch.tensor([0.5, 0.7, 0.08, 0.7])  # about the ranges of an episode
    policies = {
        reinforce: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2)),
        imitate_the_best: nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)),
        evolve: nn.Linear(4, 2),
    }
    # An agent makes its own data. These two rows only show the form of an observation and of an action.
    agents = [(observations[:2], torch.tensor([0, 1]))] * AGENTS
    clusters = {
        algorithm.__name__: fw.Cluster(policy, agents, method=fw.Method(local=fw.LocalFunction(function=algorithm)))
        for algorithm, policy in policies.items()
    }
    distillation = fw.Distillation(temperature=1, lr=0.3, passes=3)
    network = fw.Network(distillation=distillation, message_loss=0 if shares else 1)
    result = fw.simulate_clusters(clusters, network=network, public=observations, rounds=rounds, seed=seed, workers=1)
    return {name: mean_return(head.model) for name, head in result.heads.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for title, shares in (("alone", False), ("sharing", True)):
        runs = [train(options.rounds, seed, shares) for seed in options.seeds]
        print(
            f"{title:8}", "  ".join(f"{name} {fmean(run[name] for run in runs):.0f}" for name in runs[0]), f"of {STEPS}"
        )


if __name__ == "__main__":
    main()
