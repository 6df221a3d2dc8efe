"""Attention between steps, as both of PyTorch's exporters spell it out."""

import math

import pytest
from torch_exports import DYNAMO, FIXED, FREE, F, Net, assert_gives, example, load, nn, stages_of, swap, torch

from lstmext import InputError, ModelError
from lstmext.runtime.model import core_of

pytestmark = pytest.mark.filterwarnings("ignore")
WAYS = {"fixed": FIXED, "free": FREE, "dynamo": DYNAMO, "free rows": {"free": (0,)}}
each_way = pytest.mark.parametrize("way", WAYS)


def heads(y):
    return swap(y.reshape(y.shape[0], y.shape[1], 2, 2))


def scored(score):
    """`score` takes the net and y, and gives (B, T, T)."""
    return Net(lambda n, x: score(n, y := n.y(x)).softmax(-1) @ y)


def dot(n, y):
    return n.fc(y) @ swap(y)


def future(y):
    steps = torch.arange(y.shape[1])
    return steps[None] > steps[:, None]


def fused(**options):
    def connect(n, x):
        y = n.y(x)
        return swap(F.scaled_dot_product_attention(heads(n.fc(y)), heads(y), heads(x), **options)).flatten(2)

    return Net(connect)


def concatenated(n, y):
    steps = y.shape[1]
    pairs = torch.cat([y[:, :, None].expand(-1, -1, steps, -1), y[:, None].expand(-1, steps, -1, -1)], -1)
    return n.score(n.wide(pairs).tanh())[..., 0]


def multi_head(connect, **options):
    return Net(connect, f=nn.MultiheadAttention(4, 2, batch_first=True, **options))


ATTENTION = {
    "bmm": scored(lambda n, y: torch.bmm(n.fc(y), swap(y)) / 2),
    "einsum": Net(
        lambda n, x: torch.einsum("bsq,bsd->bqd", torch.einsum("bsd,bqd->bsq", x, y := n.y(x)).softmax(1), y)
    ),
    "by broadcasting": Net(
        lambda n, x: ((((y := n.y(x))[:, None] * x[:, :, None]).sum(-1, True)).softmax(2) * y[:, None]).sum(2)
    ),
    "bilinear, with a temperature": scored(lambda n, y: dot(n, y) * n.score.bias),
    "additive": scored(lambda n, y: n.score((n.fc(y)[:, :, None] + y[:, None]).tanh())[..., 0]),
    "additive, by a difference": scored(lambda n, y: ((y[:, None] - n.fc(y)[:, :, None]).tanh() * n.fc.bias).mean(-1)),
    "concatenated": scored(concatenated),
    "causal by numbers": scored(lambda n, y: dot(n, y).masked_fill(future(y), -1e9)),
    "causal by a triangle": scored(lambda n, y: dot(n, y) + torch.full((y.shape[1], y.shape[1]), -math.inf).triu(1)),
    "causal, then scaled": scored(
        lambda n, y: dot(n, y).masked_fill(torch.ones(y.shape[1], y.shape[1]).tril() == 0, -math.inf) / 3
    ),
    "keys that are masked": scored(lambda n, y: dot(n, y).masked_fill(y[:, None, :, 0] > 0.05, -1e9)),
    "keys that are masked, and causal": scored(
        lambda n, y: dot(n, y).masked_fill((y[:, None, :, 0] > 0.05) | future(y), -1e9)
    ),
    "queries and keys that are masked": scored(
        lambda n, y: dot(n, y) - 1e9 * (1 - (y[:, None, :, 0] > 0).float() * (y[:, :, None, 1] > 0).float())
    ),
    "fused": fused(scale=0.7),
    "fused and causal": fused(is_causal=True),
    "backwards": Net(lambda n, x: (n.y(x).flip(1) @ swap(x)).softmax(-1) @ x.flip(1)),
    "to fewer steps": Net(lambda n, x: (n.y(x) @ swap(x[:, 1:])).softmax(-1) @ x[:, :-1]),
    "twice": Net(lambda n, x: n.b(dot(n, y := (dot(n, x).softmax(-1) @ x)).softmax(-1) @ y)[0]),
    "several heads": multi_head(lambda n, x: n.f(y := n.y(x), x, y)[0]),
    "several heads, no weights": multi_head(lambda n, x: n.f(y := n.y(x), y, y, need_weights=False)[0][:, -1]),
    "an encoder layer": Net(lambda n, x: n.y(n.f(x)), f=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)),
}


@each_way
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_takes_any_length(tmp_path, name, way):
    net = ATTENTION[name]
    model = load(tmp_path, net, example(4, 4, 4), **WAYS[way])
    assert {"attention:", "additive"} & set(stages_of(model))
    assert_gives(model(x := example(4, 4, 4))[0], net(x))
    if core_of(model).spec.length_rule == "only":
        assert "causal" in name and way != "free"  # The file stores its mask.
    else:
        assert_gives(model(x := example(3, 53, 4))[0], net(x))


def test_a_stored_mask_ties_a_file_to_its_length(tmp_path):
    net = scored(lambda n, y: dot(n, y).masked_fill(future(y) | torch.ones(4, 4).tril(-6).bool(), -1e9))
    with pytest.raises(InputError, match="4 steps"):
        load(tmp_path, net, example(2, 4, 4), **DYNAMO)(example(2, 9, 4))


@pytest.mark.parametrize("name", ["bmm", "concatenated", "fused", "several heads"])
@pytest.mark.parametrize("way", ["fixed", "dynamo"])
def test_an_example_of_one_row(tmp_path, name, way):
    net, x = ATTENTION[name], example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(1, 4, 4), **WAYS[way])(x)[0], net(x))


@pytest.mark.parametrize("name", ["fused", "fused and causal"])
def test_the_attention_operator(tmp_path, name):
    net, x = ATTENTION[name], example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(4, 4, 4), opset_version=23, **DYNAMO)(x)[0], net(x))


def test_lengths_hide_the_padded_keys(tmp_path):
    net, x, lengths = ATTENTION["several heads"], example(3, 7, 4), [7, 1, 4]
    y = load(tmp_path, net, example(4, 4, 4))(x, lengths=lengths)[0]
    for row, length in enumerate(lengths):
        assert_gives(y[row, :length], net(x[row : row + 1, :length])[0])


@each_way
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_file_that_masks_its_keys_by_lengths(tmp_path, way, need_weights):
    def connect(n, x, lengths):
        y, padding = n.y(x), torch.arange(x.shape[1])[None] >= lengths[:, None]
        return n.f(y, y, y, key_padding_mask=padding, need_weights=need_weights)[0]

    net, x, lengths = multi_head(connect), example(3, 7, 4), torch.tensor([7, 3, 1])
    model = load(tmp_path, net, example(4, 4, 4), torch.tensor([4, 3, 2, 2]), **WAYS[way])
    assert_gives(model(x, lengths=lengths)[0], net(x, lengths))


@each_way
def test_a_mask_of_padding_tokens(tmp_path, way):
    net = multi_head(lambda n, x: n.f(y := n.y(n.fc.weight[x]), y, y, key_padding_mask=x == 0)[0])
    x = torch.tensor([[1, 2, 0, 3, 0], [0, 0, 3, 1, 1]])
    assert_gives(load(tmp_path, net, torch.ones(3, 4, dtype=torch.int64), **WAYS[way])(x)[0], net(x))


def test_a_mask_that_is_an_input(tmp_path):
    net = multi_head(lambda n, x, padding: n.f(y := n.y(x), y, y, key_padding_mask=padding)[0])
    model = load(tmp_path, net, example(3, 5, 4), example(3, 5) > 1)
    x, padding = example(2, 7, 4), example(2, 7) > 0.5
    assert_gives(model((x, padding[..., None]))[0], net(x, padding))


@pytest.mark.parametrize("root", [lambda steps: steps**0.5, lambda steps: torch.sqrt(torch.ones(()) * steps)])
def test_a_division_by_the_root_of_the_length(tmp_path, root):
    pooling = Net(lambda n, x: (n.score(y := n.y(x)).div(root(y.shape[1])).softmax(1) * y).sum(1))
    for net in (pooling, scored(lambda n, y: dot(n, y) / root(y.shape[1]))):
        assert_gives(load(tmp_path, net, example(4, 4, 4), **FREE)(x := example(3, 9, 4))[0], net(x))


BY_THE_LENGTH = {
    "scores": scored(lambda n, y: dot(n, y) / y.shape[1]),
    "scores, by the root": scored(lambda n, y: dot(n, y) / y.shape[1] ** 0.5),
    "queries": scored(lambda n, y: n.fc(y) / y.shape[1] ** 0.5 @ swap(y)),
    "queries and keys": fused(scale=6**-0.5),
    "pooling": Net(lambda n, x: (n.score(y := n.y(x)).div(y.shape[1] ** 0.5).softmax(1) * y).sum(1)),
}


@pytest.mark.parametrize("name", BY_THE_LENGTH)
def test_a_stored_division_by_the_length_ties_a_file_to_it(tmp_path, name):
    net, x = BY_THE_LENGTH[name], example(3, 6, 4)
    model = load(tmp_path, net, example(2, 6, 4), **FIXED)
    assert_gives(model(x)[0], net(x))
    with pytest.raises(InputError, match="6 steps"):
        model(example(3, 7, 4))


def test_the_root_of_a_width_that_equals_the_length_does_not(tmp_path):
    net, x = Net(lambda n, x: (n.score(y := n.y(x)).div(2).softmax(1) * y).sum(1)), example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(2, 4, 4), **FIXED)(x)[0], net(x))


def beside_its_weights(n, x):
    y, weights = n.f(y := n.y(x), y, y)
    return y, weights


NEARLY = {
    "its weights as an output": multi_head(beside_its_weights),
    "a softmax over the queries": Net(lambda n, x: dot(n, y := n.y(x)).softmax(1) @ y),
    "no softmax": Net(lambda n, x: dot(n, y := n.y(x)).sigmoid() @ y),
    "scores that are squashed": scored(lambda n, y: dot(n, y).tanh()),
    "scores that are clamped": scored(lambda n, y: (9 * dot(n, y)).clamp(max=0.1)),
    "a mask that leaks": scored(lambda n, y: dot(n, y) - 3 * future(y)),
    "the past hidden": scored(lambda n, y: dot(n, y).masked_fill(swap(future(y)[None]), -1e9)),
    "a band": scored(lambda n, y: dot(n, y).masked_fill(torch.ones(y.shape[1], y.shape[1]).triu(2) > 0, -1e9)),
    "a band, by minus infinity": scored(
        lambda n, y: dot(n, y).masked_fill(torch.ones(y.shape[1], y.shape[1]).triu(2) > 0, -math.inf)
    ),
    "weights that are masked alone": Net(lambda n, x: (dot(n, y := n.y(x)).softmax(-1) * (y[:, None, :, 0] > 0)) @ y),
}


@pytest.mark.parametrize("way", ["fixed", "dynamo"])
@pytest.mark.parametrize("name", NEARLY)
def test_other_pairs_of_steps_run_at_the_length_of_the_file(tmp_path, name, way):
    net, x = NEARLY[name], example(3, 5, 4)
    model = load(tmp_path, net, example(2, 5, 4), **WAYS[way])
    assert_gives(model(x)[0], net(x))
    with pytest.raises(InputError, match="5 steps"):
        model(example(3, 6, 4))


@pytest.mark.parametrize("name", list(NEARLY)[1:])  # PyTorch fixes the length in its own attention.
def test_other_pairs_of_steps_are_refused_at_a_free_length(tmp_path, name):
    with pytest.raises(ModelError, match=r"pairs every step with every other.*fixed number of steps"):
        load(tmp_path, NEARLY[name], example(2, 5, 4), **FREE)


@each_way
def test_attention_between_rows_is_refused(tmp_path, way):
    net = Net(lambda n, x: n.f(y := n.y(x), y, y)[0], f=nn.MultiheadAttention(4, 2))
    with pytest.raises(ModelError, match="every row of the batch with every other"):
        load(tmp_path, net, example(3, 5, 4), **WAYS[way])


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", ["bmm", "additive", "fused", "several heads"])
def test_an_example_of_one_step_runs_only_one(tmp_path, name, rows):
    net, x = ATTENTION[name], example(3, 1, 4)
    model = load(tmp_path, net, example(rows, 1, 4))
    assert_gives(model(x)[0], net(x))
    with pytest.raises(InputError, match="1 step"):
        model(example(3, 6, 4))


def blind_weights(n, x):
    return dot(n, x).masked_fill(x[:, None, :, 0] > -0.5, -math.inf).softmax(-1)


def without_nan(y, number):
    return y.masked_fill(y.isnan(), number)


@pytest.mark.parametrize(
    ("attend", "takes_any_length"),
    [
        (lambda n, x: without_nan(blind_weights(n, x), 0) @ x, True),
        (lambda n, x: without_nan(blind_weights(n, x), 0.2) @ x, False),
        (lambda n, x: without_nan(n.fc(blind_weights(n, x) @ x), 0), False),
    ],
)
def test_a_file_that_replaces_the_nan_of_a_query_that_sees_no_key(tmp_path, attend, takes_any_length):
    net, x = Net(lambda n, x: n.y(attend(n, x))), example(3, 5, 4)
    x[0, :, 0] = 1
    model = load(tmp_path, net, example(2, 5, 4))
    assert_gives(model(x)[0], net(x))
    assert ("attention:" in stages_of(model)) == takes_any_length
