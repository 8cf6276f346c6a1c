"""A user's shortest script, which says when it has imported the library and when its first round has ended."""

import sys

from fedweave import Dirichlet, load_clients, model_for, simulate

if __name__ == "__main__":
    print("Imported", flush=True)
    data = load_clients(sys.argv[1], partition=Dirichlet(clients=1000))
    simulate(model_for(data, "mlp"), data, method="fedavg", rounds=1, on_round=lambda _: print("Round 1/1", flush=True))
