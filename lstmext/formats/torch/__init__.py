"""Files from torch.save and torch.jit.save: a state dict, a whole module, or a checkpoint that holds either."""

from pathlib import Path

from lstmext.formats import named, shards
from lstmext.formats.torch.loading import load
from lstmext.formats.torch.searching import named_tensors
from lstmext.ir.spec import Spec


def read(path: Path, select: str | None) -> Spec:
    return named.read(shards.read_all(path, lambda shard: named_tensors(load(shard))), select)
