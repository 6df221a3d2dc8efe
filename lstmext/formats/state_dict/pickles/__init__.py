"""Files from torch.save and torch.jit.save: a state dict, a whole module, or a checkpoint that holds either."""

from lstmext.formats import state_dict
from lstmext.formats.state_dict import shards
from lstmext.formats.state_dict.pickles.loading import load
from lstmext.formats.state_dict.pickles.searching import named_tensors
from lstmext.io.sources import Source
from lstmext.ir.spec import Spec


def read(path: Source, select: str | None) -> Spec:
    return state_dict.read(shards.read_all(path, lambda shard: named_tensors(load(shard))), select)
