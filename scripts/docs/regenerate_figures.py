"""Run experiments and plot them: all, or those whose names match the given patterns.

    python scripts/docs/regenerate_figures.py                all, which takes hours
    python scripts/docs/regenerate_figures.py "vi_*" --docs  the PID-VI figures, copied into docs/figures/

An experiment whose directory exists runs only its missing jobs; delete the directory to rerun all of them.
"""

import argparse
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main() -> None:
    """Run and plot the experiments that `sys.argv` selects."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, default=Path("outputs/paper"))
    parser.add_argument("--docs", action="store_true", help="update the images that the docs embed")
    arguments = parser.parse_args()
    names = sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml"))
    selected_names = [name for name in names if any(fnmatch(name, pattern) for pattern in arguments.patterns)]
    if not selected_names:
        parser.error(f"no experiment matches; choose from {', '.join(names)}")
    docs_text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    for name in selected_names:
        sweep_directory = arguments.out / name
        subprocess.run(
            [sys.executable, "-m", "cpid.run", "-m", f"experiment={name}", f"hydra.sweep.dir={sweep_directory}"],
            check=True,
        )
        subprocess.run(
            [sys.executable, "-m", "cpid.cli.plot", sweep_directory, "--smooth=15"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        for image_path in sweep_directory.glob("figures/*.png") if arguments.docs else ():
            if (relative_path := f"figures/{name}_{image_path.name}") in docs_text:
                shutil.copy(image_path, ROOT / "docs" / relative_path)


if __name__ == "__main__":
    main()
