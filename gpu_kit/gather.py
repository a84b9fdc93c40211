"""Downloads the kit's wheels."""

import shutil
import subprocess
import sys
from pathlib import Path

from gpu_kit import KIT, ROOT

_MOST_BYTES = 50 << 20
_TARGET = ["--python-version=3.12", "--platform=manylinux2014_x86_64", "--platform=manylinux_2_28_x86_64"]


def main() -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    wanted = ["-r", str(Path(__file__).with_name("wheels.txt")), "-c", str(ROOT / "constraints.txt")]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, *_TARGET, *wanted, "--dest", str(KIT)], check=True)
    sizes = [wheel.stat().st_size for wheel in KIT.iterdir()]
    print(f"{KIT.name} has {len(sizes)} wheels in {sum(sizes) / (1 << 20):.1f} MiB")
    if sum(sizes) > _MOST_BYTES:
        raise SystemExit(f"That is over {_MOST_BYTES >> 20} MiB. Take something out of gpu_kit/wheels.txt.")


if __name__ == "__main__":
    main()
