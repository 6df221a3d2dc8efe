"""Whole networks, freshly exported by both of PyTorch's exporters, and run at other sizes than the example's."""

import pytest
from torch_exports import (
    DYNAMO,
    FIXED,
    FREE,
    F,
    Net,
    after,
    assert_gives,
    example,
    load,
    nn,
    over_time,
    stages_of,
    swap,
    torch,
)

from lstmext import InputError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore")


def luong(n, x):
    y, (h, _) = n.a(x)
    weights = (y @ h[-1].unsqueeze(2) / y.size(-1) ** 0.5).softmax(1)
    return n.wide(torch.cat([(swap(weights) @ y)[:, 0], h[-1]], 1))


def own_layer_norm(n, x):
    y = n.y(x)
    return n.fc.bias * (y - y.mean(-1, keepdim=True)) / (y.var(-1, False, True) + 0.01).sqrt()


def inside_a_step(n, x):
    steps = n.y(x).reshape(-1, 1, 4)
    return n.b(n.f(steps).reshape(x.shape[0], x.shape[1], 4))[0]


def autoencoder(n, x):
    return n.fc(n.b(n.a(x)[1][0][-1].unsqueeze(1).repeat(1, x.shape[1], 1))[0]) - x


def decoder_of_zeros(n, x):
    return n.b(x.new_zeros(x.shape[0], 3, 4), n.a(x)[1])[0]


def stepwise_decoder(n, x):
    state, step, steps = n.a(x)[1], x[:, -1:], []
    for _ in range(3):
        y, state = n.b(step, state)
        steps.append(step := n.fc(y))
    return torch.cat(steps, 1)


ANY_LENGTH = {
    "functions": Net(lambda n, x: (1 / (n.y(x.abs().sqrt()).exp() + 1)).log().erf() ** 3 + x.abs() ** 1.5 + 2**x),
    "activations": after(
        nn.Sequential(nn.GELU(), nn.SiLU(), nn.GELU("tanh"), nn.SELU(), nn.CELU(0.5), nn.Mish(), nn.Hardswish())
    ),
    "more activations": after(nn.Sequential(nn.PReLU(), nn.Softplus(2), nn.LogSigmoid(), nn.Tanhshrink(), nn.GLU())),
    "bounds": Net(lambda n, x: torch.where(x > 0.1, torch.maximum(n.y(x), x), torch.minimum(x, n.fc.bias))),
    "layer norm": after(nn.LayerNorm(4)),
    "own layer norm": Net(own_layer_norm),
    "rms norm": Net(lambda n, x: (y := n.y(x)) * (y.pow(2).mean(-1, keepdim=True) + 0.01).rsqrt()),
    "unit norm": Net(lambda n, x: F.normalize(n.y(x), dim=-1) + F.normalize(x, 1, -1)),
    "group norm": Net(lambda n, x: n.f(n.y(x)[:, -1]), f=nn.GroupNorm(2, 4)),
    "batch norm": over_time(nn.BatchNorm1d(4), nn.PReLU(4)),
    "reductions": Net(lambda n, x: (y := n.y(x)).amin(-1, True) * x.sum(-1, True) + y.logsumexp(2, True)),
    "learned mixture": Net(lambda n, x: (w := n.fc.bias.softmax(0))[0] * n.y(x) + w[1].sigmoid() * x),
    "skip": Net(lambda n, x: n.wide(torch.cat([n.y(x) + x, x[..., [3, 1, 1, 0]]], 2)) * n.score(x)),
    "context": Net(lambda n, x: n.wide(torch.cat([x, n.y(x).mean(1, True).expand(-1, x.shape[1], -1)], 2))),
    "convolution": over_time(nn.Conv1d(4, 4, 3, 2, 1), nn.ReLU(), nn.Conv1d(4, 4, 2, dilation=2, padding=2, groups=2)),
    "causal": over_time(nn.ConstantPad1d((4, 0), 0.0), nn.Conv1d(4, 4, 3, dilation=2, groups=4), nn.Conv1d(4, 4, 1)),
    "pooling": over_time(nn.AvgPool1d(3, 1, 1, count_include_pad=False), nn.MaxPool1d(3, 2, 1, ceil_mode=True)),
    "padded pooling": over_time(nn.ConstantPad1d((1, 2), 0.5), nn.AvgPool1d(3, 2, 1, ceil_mode=True)),
    "inside a step": Net(
        inside_a_step, f=nn.Sequential(nn.Conv1d(1, 2, 3, padding=1, padding_mode="reflect"), nn.MaxPool1d(2))
    ),
    "crops": Net(lambda n, x: n.y(x[:, 1:] - x[:, :-1])[:, ::2]),
    "single steps": Net(lambda n, x: (y := n.y(x))[:, 0] + y[:, 1] * y[:, -2]),
    "totals": Net(lambda n, x: torch.cat([(y := n.y(x)).sum(1), y.amax(1), y.amin(1), y.mean((1, 2))[:, None]], 1)),
    "global pooling": Net(lambda n, x: n.fc(F.adaptive_avg_pool1d(swap(n.y(x)), 1).flatten(1))),
    "attention": Net(lambda n, x: ((y := n.y(x)) * n.score(y.tanh()).softmax(1)).sum(1)),
    "luong": Net(luong),
    "heads of attention": Net(
        lambda n, x: torch.einsum("btk,bth->bkh", n.fc(y := n.y(x)).log_softmax(1).exp(), y).flatten(1)
    ),
    "horizon": Net(lambda n, x: n.f(n.y(x)[:, -2:].flatten(1)).view(-1, 3, 2), f=nn.Linear(8, 6)),
    "decoded horizon": Net(lambda n, x: n.b(n.f(n.y(x)[:, -1]).view(-1, 3, 4).tanh())[0], f=nn.Linear(4, 12)),
    "repeat": Net(lambda n, x: n.b(n.fc(n.y(x)[:, -1:].expand(-1, 5, -1)))[0]),
    "decoder": Net(lambda n, x: n.b(x, n.a(x)[1])[0]),
    "decoder of zeros": Net(decoder_of_zeros),
    "stepwise decoder": Net(stepwise_decoder),
    "cell state": Net(lambda n, x: n.fc(n.a(x)[1][1][0])),
    "gru": Net(
        lambda n, x: n.r(n.wide((both := n.g(x))[0]), both[1][-1:])[0],
        g=nn.GRU(4, 4, 2, batch_first=True, bidirectional=True),
        r=nn.GRU(4, 4, batch_first=True),
    ),
    "two heads": Net(lambda n, x: ((y := n.y(x)).relu(), n.score(y[:, -1]))),
}
FROM_THE_SHAPE = {
    "autoencoder": Net(autoencoder),
    "mean by hand": Net(lambda n, x: n.y(x).sum(1) / x.shape[1]),
    "counted from the end": Net(lambda n, x: n.y(x)[:, x.shape[1] - 2] + n.b(x[:, : x.shape[1] - 1])[0][:, -1]),
    "deviation": Net(lambda n, x: n.y(x).std(1)),
    "zeros like x": Net(lambda n, x: n.b(torch.zeros_like(x), n.a(x)[1])[0]),
}
ONE_LENGTH = {
    "flatten": Net(lambda n, x: n.f(swap(n.y(x)).flatten(1)), f=nn.Linear(16, 3)),
    "dense over time": Net(lambda n, x: n.y(x * swap(n.fc(swap(x)).softmax(-1)))),
    "positions": Net(lambda n, x: n.y(x + n.fc.weight)),
}
NEAR_MISSES = {
    "softmax across rows": (Net(lambda n, x: n.y(x).softmax(0)), "Softmax.*across the batch axis"),
    "softmax across rows first": (Net(lambda n, x: n.y(x.softmax(0))), "Softmax.*across the batch axis"),
    "mean of the rows": (Net(lambda n, x: (y := n.y(x)) - y.mean(0)), "ReduceMean.*across the batch axis"),
    "norm across time": (after(nn.LayerNorm((4, 4))), "LayerNormalization.*across steps"),
    "view for transpose": (Net(lambda n, x: n.f(swap(n.y(x).reshape(4, 2, 8))), f=nn.Linear(2, 2)), "mixes steps"),
    "rows with rows": (Net(lambda n, x: (h := n.y(x)[:, -1]) @ h.T), "every row of the batch with every other"),
    "rows as steps": (Net(lambda n, x: n.y(x) + n.y(x)[:, -1]), "Add.*row"),
    "a constant for each row": (Net(lambda n, x: n.y(x)[:, -1] + n.fc.weight), "Add.*varies along the batch"),
}


@pytest.mark.parametrize("way", [FIXED, FREE, DYNAMO], ids=["fixed", "free", "dynamo"])
@pytest.mark.parametrize("name", ANY_LENGTH)
def test_a_network_runs_at_other_sizes(tmp_path, name, way):
    net, steps = ANY_LENGTH[name], 16 if "pooling" in name or name == "convolution" else 4
    model = load(tmp_path, net, example(4, steps, 4), **way)
    for x in (example(4, steps, 4), example(3, 23, 4)):
        assert_gives(model(x)[0], net(x))
    assert model.inputs[0].steps == (None if way is FREE else steps)


@pytest.mark.parametrize("name", ["attention", "luong", "context", "horizon", "inside a step", "global pooling"])
@pytest.mark.parametrize("way", [FIXED, DYNAMO, {"opset_version": 11}], ids=["fixed", "dynamo", "opset 11"])
def test_an_example_of_one_row(tmp_path, name, way):
    net, x = ANY_LENGTH[name], example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(1, 4, 4), **way)(x)[0], net(x))


@pytest.mark.parametrize("free", [(0,), (0, 1)])
@pytest.mark.parametrize("name", FROM_THE_SHAPE)
def test_a_size_from_the_shape_follows_x(tmp_path, name, free):
    net, x = FROM_THE_SHAPE[name], example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(4, 4, 4), free=free)(x)[0], net(x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ONE_LENGTH)
def test_a_network_of_one_length_takes_no_other(tmp_path, name, dynamo):
    net, x = ONE_LENGTH[name], example(3, 4, 4)
    model = load(tmp_path, net, example(4, 4, 4), dynamo=dynamo)
    assert_gives(model(x)[0], net(x))
    with pytest.raises(InputError, match="built for 4 steps"):
        model(example(3, 5, 4))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_refused_by_name(tmp_path, name, dynamo):
    net, message = NEAR_MISSES[name]
    with pytest.raises(ModelError, match=message):
        load(tmp_path, net, example(4, 4, 4), dynamo=dynamo)


def test_one_row_hides_no_softmax_across_rows(tmp_path):
    with pytest.raises(ModelError, match="across the batch axis"):
        load(tmp_path, NEAR_MISSES["softmax across rows"][0], example(1, 4, 4))


def test_a_crop_that_leaves_the_example_one_step_is_still_a_crop(tmp_path):
    net, x = Net(lambda n, x: n.y(x)[:, 1:-1]), example(3, 7, 4)
    assert_gives(load(tmp_path, net, example(4, 3, 4))(x)[0], net(x))


def test_the_middle_step_is_not_baked_in(tmp_path):
    with pytest.raises(ModelError, match="no fixed distance from either end"):
        load(tmp_path, Net(lambda n, x: n.y(x)[:, x.shape[1] // 2]), example(4, 4, 4), **FREE)


@pytest.mark.parametrize("way", [FIXED, FREE, DYNAMO], ids=["fixed", "free", "dynamo"])
@pytest.mark.parametrize(
    ("connect", "shapes"),
    [
        (lambda n, x, z: n.fc(n.b(z, n.a(x)[1])[0]), [(4, 4, 4), (3, 2, 4)]),
        (lambda n, z, x: n.b(x, (h := n.fc(z)[None], h.tanh()))[0] * z[:, None], [(4, 4), (3, 4)]),
        (lambda n, x, z: (n.y(x)[:, -1] - n.b(z)[0].amax(1), n.fc(z)), [(4, 4, 4), (3, 2, 4)]),
    ],
)
def test_several_inputs(tmp_path, connect, shapes, way):
    net, (first, then) = Net(connect), shapes
    order = -1 if len(first) == 2 else 1
    model = load(tmp_path, net, *(example(4, 4, 4), example(*first) + 1)[::order], **way)
    x = (example(3, 7, 4), example(*then))[::order]
    assert_gives(model(x)[0], net(*x))


def test_a_repeat_follows_the_input_whose_length_it_took(tmp_path):
    net = Net(lambda n, x, z: n.b(n.y(x)[:, -1:].expand(-1, z.shape[1], -1))[0] + z.mean(1, True))
    x = example(3, 7, 4), example(3, 2, 4)
    assert_gives(load(tmp_path, net, example(4, 4, 4), example(4, 4, 4), **FREE)(x)[0], net(*x))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_channels_first_file_takes_and_gives_channels_last(tmp_path, dynamo, channels):
    net, x = Net(lambda n, x: swap(n.y(swap(n.f(x)))), f=nn.Conv1d(channels, 4, 2)), example(3, channels, 7)
    assert_gives(load(tmp_path, net, example(4, channels, 4), dynamo=dynamo)(x.mT)[0], net(x).mT)


@pytest.mark.parametrize("way", [FIXED, FREE, DYNAMO], ids=["fixed", "free", "dynamo"])
def test_inner_axes(tmp_path, way):
    net, x = (
        Net(lambda n, x: n.y(n.f(x.flatten(0, 1)).view(*x.shape[:2], 4)), f=nn.Conv1d(4, 2, 3)),
        example(3, 7, 4, 4),
    )
    model = load(tmp_path, net, example(4, 4, 4, 4), **way)
    for given in (x, x.flatten(2)):
        assert_gives(model(given)[0], net(x))


def padded(n, x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
    y, (h, _) = n.a(packed)
    return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], h[-1]


def masked_attention(n, x, lengths):
    y, hidden = padded(n, x, lengths)[0], torch.arange(x.shape[1])[None] >= lengths[:, None]
    return (n.score(y)[..., 0].masked_fill(hidden, -torch.inf).softmax(1)[..., None] * y).sum(1)


@pytest.mark.parametrize("free", [(0,), (0, 1)])
@pytest.mark.parametrize(
    "connect",
    [
        lambda n, x, lengths: n.fc(padded(n, x, lengths)[0]).mean(1),
        lambda n, x, lengths: n.fc((both := padded(n, x, lengths))[0][:, -1]) + both[1],
        lambda n, x, lengths: n.fc(padded(n, x, lengths)[0]).gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 4))[
            :, 0
        ],
        lambda n, x, lengths: n.b(padded(n, x, lengths)[0].flip(1))[0] + x,
        lambda n, x, lengths: padded(n, x, lengths)[0].sum(1) / lengths[:, None],
        lambda n, x, lengths: (n.y(x) * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).amax(1),
        masked_attention,
    ],
)
def test_a_file_that_takes_lengths_reads_the_padding_as_pytorch_does(tmp_path, connect, free):
    net, x, lengths = Net(connect), example(3, 7, 4), torch.tensor([7, 3, 1])
    model = load(tmp_path, net, example(4, 4, 4), torch.tensor([4, 3, 2, 2]), free=free)
    assert_gives(model(x, lengths=lengths)[0], net(x, lengths))


@pytest.mark.parametrize("way", [FIXED, DYNAMO], ids=["decomposed", "fused"])
def test_what_an_exporter_spells_out_is_one_stage(tmp_path, way):
    layers = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.GELU("tanh"), nn.SiLU()
    net = Net(lambda n, x: n.f(n.fc(n.y(x))[:, -1]), f=nn.Sequential(*layers))
    model, x = load(tmp_path, net, example(4, 4, 4), **way), example(3, 7, 4)
    assert stages_of(model) == ["lstm", "dense", "last", "scaling", "dense", "gelu", "layer", "gelu_tanh", "silu"]
    assert_gives(model(x)[0], net(x))


@pytest.mark.parametrize(
    "nearly",
    [
        lambda y: y * (1 + (y / 1.4).erf()) / 2,
        lambda y: y * (1.702 * y).sigmoid(),
        lambda y: (y - y.mean(-1, True)) / (y.pow(2).mean(-1, True) + 0.01).sqrt(),
        lambda y: (y - y.mean(-1, True)) / (y.var(-1, False, True).sqrt() + 0.01),
    ],
)
def test_what_only_resembles_an_idiom_runs_as_it_is_spelled(tmp_path, nearly):
    net, x = Net(lambda n, x: nearly(n.y(x) * 4)), example(3, 7, 4)
    model = load(tmp_path, net, example(4, 4, 4))
    assert not {"gelu", "silu", "layer"}.intersection(stages_of(model))
    assert_gives(model(x)[0], net(x))
