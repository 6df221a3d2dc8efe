"""Runs lstmext and PyTorch in turn on two threads each, having first imported the module named.

A wheel carries its own OpenMP runtime, and PyTorch carries another. `import lstmext` alone loads no runtime,
so to put ours first, name the engine.
"""

import importlib
import sys


def main(first):
    importlib.import_module(first)
    import numpy as np
    import torch

    import lstmext
    from lstmext.backends.cpu import engine

    torch.manual_seed(0)
    torch.set_num_threads(2)
    net, x = torch.nn.LSTM(32, 128, 2).requires_grad_(False), torch.randn(50, 64, 32)
    model = lstmext.LSTM.from_arrays(net.state_dict(), batch_first=False)
    engine.set_threads(2, 2, polite=False)  # even on busy cores
    workspace = lstmext.Workspace()
    for _ in range(3):
        np.testing.assert_allclose(model(x.numpy(), workspace=workspace)[0], net(x)[0].numpy(), atol=2e-6)
        assert engine.latest_sharing(workspace)[1] == 2
    print(f"with {first} first, both give the same")


if __name__ == "__main__":
    main(sys.argv[1])
