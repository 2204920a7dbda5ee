"""The entry point and the flags of `cpid-run`."""

import argparse
import os
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path

from cpid.cli import common as cli
from cpid.core.garbage_collection import freeze_imports
lazy from cpid.cli import show_config, train

_CONFIG_DIR_FLAGS = ("-cd", "--config-dir", "-cp", "--config-path")
_INTRODUCTION = """\
Examples:
  cpid-run algo=pid_lagrangian env=SafetyPointGoal1 kp=0.1
  cpid-run algo=pid_vi env=ChainWalk task=evaluation kp=1 ki=-0.4
  cpid-run -m kp=0,0.1 ki=0.001,0.01 seed=0,1,2
  cpid-run --config-dir my_conf experiment=mine
  cpid-run resume=outputs/NAME

Runs an algorithm on an env, and writes the results to a new directory under outputs/.

Common settings:
  algo, env, gains, experiment      what to run; --list shows the choices
  kp, ki, kd                        the gains; these override the set that `gains` names
  seed, discount, threads, label    every algorithm
  total_steps, cost_limit, num_envs, engine, device, init, snapshot_every
                                    learning from samples
  task, tolerance, max_iterations   finite MDPs
  algo.*, env.*                     everything else; --show prints them all
  multiplier._target_, update._target_, network._target_
                                    a custom class; its arguments go in the same section
  logger                            tensorboard or wandb
  hydra.run.dir, hydra.sweep.dir    the output directory
  hydra/launcher=slurm              submit a sweep to a cluster
  resume                            a run or sweep to resume"""


def main() -> None:
    cli.run_and_exit(_dispatch_command)


def _create_parser() -> argparse.ArgumentParser:
    parser = cli.CommandParser("cpid-run", _INTRODUCTION)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of the listed values")
    parser.add_argument("--list", action="store_true", help="list the algos, envs, gains and experiments")
    parser.add_argument(
        "--show", action="store_const", const="job", dest="cfg", help="print the resolved settings and stop"
    )
    parser.add_argument(
        "-c", "--cfg", choices=["job", "hydra", "all"], help="the same, or Hydra's own settings, or both"
    )
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this key")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve the ${...} of Hydra's settings too")
    parser.add_argument(
        *_CONFIG_DIR_FLAGS,
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        dest="config_dirs",
        help="a directory of custom config files",
    )
    parser.add_argument(
        "-cn", "--config-name", metavar="NAME", help="a primary config in that directory; a saved run's is `config`"
    )
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", metavar="TOPIC", help="searchpath, defaults, defaults-tree or plugins"
    )
    parser.add_argument(
        "-sc", "--shell-completion", action="store_true", help='tab completion: eval "$(cpid-run -sc install=bash)"'
    )
    parser.add_argument("--hydra-help", action="store_true", help="Hydra's own help")
    parser.add_argument("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    return parser


def _dispatch_command() -> int:
    arguments = _create_parser().parse_intermixed_args()
    if arguments.shell_completion:
        words = os.environ.get("COMP_LINE", "").split()
        arguments.config_dirs = [Path(value) for flag, value in pairwise(words) if flag in _CONFIG_DIR_FLAGS]
    if arguments.info or arguments.shell_completion or arguments.hydra_help:
        return show_config.delegate_to_hydra(arguments)
    if "cpid.cli.train" not in sys.modules:
        with freeze_imports():
            import_module("cpid.cli.train")
    return train.run_command(arguments)


if __name__ == "__main__":
    main()
