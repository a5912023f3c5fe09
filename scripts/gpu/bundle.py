#!/usr/bin/env python3
"""Builds everything that check.py needs into bundle/PART. It needs nvcc and Rust, but no GPU.

Copy the checkout, including bundle/, to the machine with the GPU. FUSED_ADAM_CUDA_ARCH selects the
architectures (default: Ampere and later). FUSED_ADAM_BUNDLES overrides the directory bundle/.
"""

import argparse
import os
import shutil
import subprocess
import sys

from environment import BUNDLES, enter_repository, get_variable
from parts import PARTS

MAX_BUNDLE_MIB = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    part = parser.parse_args().part

    enter_repository()
    archs = get_variable("FUSED_ADAM_CUDA_ARCH", "8.0;9.0+PTX")
    os.environ.update(FUSED_ADAM_CUDA="1", FUSED_ADAM_CUDA_ARCH=archs)
    bundle = BUNDLES / part
    if bundle.exists():
        shutil.rmtree(bundle)
    bundle.mkdir(parents=True)
    PARTS[part].build(bundle)

    size_mib = sum(path.stat().st_size for path in bundle.rglob("*")) / 2**20
    if size_mib >= MAX_BUNDLE_MIB:
        sys.exit(f"{bundle} has {size_mib:.1f} MiB, expected under {MAX_BUNDLE_MIB} MiB")
    status, commit = subprocess.getstatusoutput("git describe --always --dirty")
    # Written last, so that it also marks the bundle as complete.
    (bundle / "VERSION").write_text(f"{commit if status == 0 else 'no commit'}, for {archs}\n")
    print(f"{bundle}: {size_mib:.1f} MiB. Run it with: scripts/gpu/check.py {part}")


if __name__ == "__main__":
    main()
