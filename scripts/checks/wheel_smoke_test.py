"""Takes one step with the installed wheel, on the device that the first argument names."""

import os
import sys


def main() -> None:
    # The caller may need a compiler on PATH to build the mock driver, but the package must not.
    os.environ["PATH"] = os.path.dirname(sys.executable)

    import torch

    import fused_adam

    assert fused_adam.__file__.startswith(sys.prefix), fused_adam.__file__
    weight = torch.ones(5000, device=sys.argv[1], requires_grad=True)
    weight.grad = torch.full_like(weight, 0.5)
    fused_adam.Adam([weight], lr=0.1).step()
    torch.testing.assert_close(weight.cpu(), torch.full((5000,), 0.9))
    print(f"ok: the wheel steps on {weight.device}")


if __name__ == "__main__":
    main()
