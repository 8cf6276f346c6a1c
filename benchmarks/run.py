"""Times fedweave beside a plain loop and the installed rivals, and checks its other targets."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import asynchrony
import deployed
import on_ray
import own_data
import presets
import privacy
import psutil
import rivals
import rules
import speed
import start_up
import targets

_PARTS = ("speed", "presets", "asynchrony", "rules", "own-data", "privacy", "deploy", "ray", "targets")
_FILES = ("cifar", "pacs", "text")
_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS)
    parser.add_argument("--workloads", nargs="+", choices=speed.LEADS, metavar="NAME", help=", ".join(speed.LEADS))
    parser.add_argument("--repeats", type=int, default=3, help="runs per figure, of which the median is shown")
    parser.add_argument("--rounds", type=int, default=0, help="for speed, untimed ones included. Default: by workload")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="hold every system to AVX2")
    parser.add_argument("--all-modes", action="store_true", help="also time BlazeFL's slow mode, `processes`")
    parser.add_argument(
        "--install-rivals",
        action="store_true",
        help="put pfl, BlazeFL and FLSim in .rivals first, and BlazeFL also on python3.14t if that is on the PATH",
    )
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), metavar="DIR")
    parser.add_argument("--cifar", type=Path, metavar="NPZ", help="x (N, 32, 32, 3) and y. Default: random pixels")
    parser.add_argument("--pacs", type=Path, metavar="NPZ", help="x (N, 64, 64, 3), y and domain. Default: the same")
    parser.add_argument("--text", type=Path, metavar="FILE", help="for lstm, transformer and lora. Default: made up")
    options = parser.parse_args()
    if not options.fashion.is_dir():
        parser.error("Fashion-MNIST is missing: install Debian's dataset-fashion-mnist, or pass --fashion DIR")
    for name in _FILES:
        if (file := getattr(options, name)) and not file.is_file():
            parser.error(f"--{name}: there is no file {file}")
    if min(options.repeats, options.cores) < 1 or options.rounds < 0:
        parser.error("--repeats, --cores and --rounds must be positive")
    return options


def show(options: argparse.Namespace) -> None:
    fashion, repeats, cores = options.fashion.absolute(), options.repeats, options.cores
    workloads = options.workloads or list(speed.LEADS)
    if options.only in (None, "speed"):
        speed.show(workloads, repeats, cores, options.rounds, options.all_modes)
    if options.only in (None, "presets"):
        presets.show(options.workloads or ["mlp", "lenet"], repeats, cores)
        start_up.show(fashion, repeats)
    if options.only in (None, "asynchrony"):
        asynchrony.show(workloads, repeats, cores)
    if options.only in (None, "rules"):
        rules.show()
    if options.only in (None, "own-data"):
        own_data.show(fashion, repeats)
    if options.only in (None, "privacy"):
        privacy.show(fashion, repeats)
    if options.only in (None, "deploy"):
        deployed.show(fashion, repeats)
    if options.only in (None, "ray"):
        on_ray.show(repeats, cores)
    if options.only in (None, "targets"):
        targets.show(fashion, repeats)


def main() -> None:
    options = read_options()
    if options.install_rivals:
        rivals.install()
    files = {name: getattr(options, name) for name in _FILES}
    for name, path in (files | {"fashion": options.fashion}).items():
        os.environ[f"BENCHMARK_{name.upper()}"] = str(path.absolute()) if path else ""
    if options.avx2:
        os.environ |= _AVX2
    if hasattr(process := psutil.Process(), "cpu_affinity"):  # every system inherits the same cores
        process.cpu_affinity(process.cpu_affinity()[: options.cores])

    machine = f"{options.cores} cores, {platform.machine()}{' held to AVX2' if options.avx2 else ''}"
    data = ", ".join(f"{name}: {path.name if path else 'made up'}" for name, path in files.items())
    print(f"{machine}, torch {version('torch')}; {data}\n", flush=True)
    with TemporaryDirectory(prefix="benchmark-") as cache:
        os.environ["BENCHMARK_CACHE"] = cache
        show(options)


if __name__ == "__main__":
    main()
