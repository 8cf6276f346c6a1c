"""Times fedweave beside a plain loop and the installed rivals, and checks its other targets."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

import asynchrony
import deployed
import on_ray
import own_data
import privacy
import psutil
import rivals
import rules
import speed
import targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=("speed", "asynchrony", "rules", "own-data", "privacy", "deploy", "ray", "targets")
    )
    parser.add_argument("--workloads", nargs="+", choices=speed.ROUNDS, default=list(speed.ROUNDS))
    parser.add_argument("--repeats", type=int, default=3, help="runs per figure, of which the median is shown")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--install-rivals", action="store_true", help="put pfl, BlazeFL and FLSim in .rivals first")
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), metavar="DIR")
    parser.add_argument("--cifar", type=Path, metavar="NPZ", help="x (N, 32, 32, 3) and y. Default: random pixels")
    options = parser.parse_args()
    if not options.fashion.is_dir():
        parser.error("Fashion-MNIST is missing: install Debian's dataset-fashion-mnist, or pass --fashion DIR")
    if options.install_rivals:
        rivals.install()
    os.environ["BENCHMARK_FASHION"] = str(options.fashion.absolute())
    os.environ["BENCHMARK_CIFAR"] = str(options.cifar.absolute()) if options.cifar else ""
    if hasattr(process := psutil.Process(), "cpu_affinity"):  # every system inherits the same cores
        process.cpu_affinity(process.cpu_affinity()[: options.cores])

    images = options.cifar.name if options.cifar else "random pixels"
    print(f"{options.cores} cores, {platform.machine()}, torch {version('torch')}, cnn and resnet20 on {images}\n")
    if options.only in (None, "speed"):
        speed.show(options.workloads, options.repeats, options.cores)
    if options.only in (None, "asynchrony"):
        asynchrony.show(options.workloads, options.repeats, options.cores)
    if options.only in (None, "rules"):
        rules.show(options.workloads, options.repeats)
    if options.only in (None, "own-data"):
        own_data.show(options.fashion.absolute(), options.repeats)
    if options.only in (None, "privacy"):
        privacy.show(options.fashion.absolute(), options.repeats)
    if options.only in (None, "deploy"):
        deployed.show(options.fashion.absolute(), options.repeats)
    if options.only in (None, "ray"):
        on_ray.show(options.repeats, options.cores)
    if options.only in (None, "targets"):
        targets.show(options.fashion.absolute(), options.repeats)


if __name__ == "__main__":
    main()
