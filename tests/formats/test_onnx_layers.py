"""Images, groups, norms over time, padding, arg-max and categories, from both of PyTorch's exporters."""

import numpy as np
import pytest
from torch_exports import (
    DYNAMO,
    FIXED,
    FREE,
    F,
    Net,
    assert_gives,
    example,
    load,
    nn,
    over_time,
    stages_of,
    swap,
    torch,
)

import lstmext
from lstmext import InputError, ModelError

from builders import spec_of
from generated import Generated

pytestmark = pytest.mark.filterwarnings("ignore")
each_way = pytest.mark.parametrize("way", [FIXED, FREE, DYNAMO], ids=["fixed", "free", "dynamo"])


def spectrogram(*layers):
    """x is one channel, with time as its first axis."""
    return Net(lambda n, x: n.y(swap(n.f(x[:, None])).flatten(2)), f=nn.Sequential(*layers))


def categories(n, x):
    return n.b(n.wide(torch.cat([n.fc.weight[x[..., 3].long()], n.y(x)], -1)))[0]


ANY_LENGTH = {
    "a spectrogram": spectrogram(
        nn.Conv2d(1, 6, (3, 2), padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(6, 2, (2, 1))
    ),
    "along each axis in turn": spectrogram(nn.Conv2d(1, 3, (3, 1)), nn.Conv2d(3, 4, (1, 4)), nn.MaxPool2d((2, 1))),
    "a pool that hangs over": spectrogram(nn.Conv2d(1, 2, 1), nn.AvgPool2d(3, 2, 1, True), nn.Conv2d(2, 2, (1, 2))),
    "a mean without its padding": spectrogram(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "2-D groups": spectrogram(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 16, 3, 2, 1, groups=2), nn.Conv2d(16, 4, 2, groups=4)),
    "a 2-D instance norm": spectrogram(nn.Conv2d(1, 2, 3), nn.InstanceNorm2d(2, affine=True)),
    "a 2-D group norm": spectrogram(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d((1, 2))),
    "2-D reflection": spectrogram(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")),
    "depthwise": over_time(nn.Conv1d(4, 8, 3, padding=2, dilation=2, groups=4), nn.Conv1d(8, 4, 1, groups=2)),
    "instance norm": over_time(nn.InstanceNorm1d(4, affine=True)),
    "group norm": over_time(nn.GroupNorm(2, 4)),
    "reflected": over_time(nn.ReflectionPad1d((3, 1)), nn.Conv1d(4, 4, 2)),
    "filters made of sines": Net(
        lambda n, x: n.y(swap(F.conv1d(swap(x), (n.fc.weight.sin() + n.fc.bias.cos())[..., None])))
    ),
    "repeated, and cropped": over_time(nn.ReplicationPad1d((2, -1))),
    "arg-max": Net(lambda n, x: n.fc(n.y(x)).argmax(-1, True).float() + n.y(x).argmin(-1)[..., None]),
}


@each_way
@pytest.mark.parametrize("name", ANY_LENGTH)
def test_a_network_runs_at_other_sizes(tmp_path, name, way):
    net = ANY_LENGTH[name]
    model = load(tmp_path, net, example(4, 8, 4), **way)
    for x in (example(4, 8, 4), example(3, 23, 4)):
        assert_gives(model(x)[0], net(x))


def separable(channels, outputs):
    return (
        nn.Conv2d(channels, channels, 3, 1, 1, groups=channels),
        nn.Conv2d(channels, outputs, 1),
        nn.BatchNorm2d(outputs),
    )


@each_way
@pytest.mark.parametrize("rows", [1, 3])
def test_images_inside_each_step_stream(tmp_path, way, rows):
    def connect(n, x):
        return n.y(n.f(x.flatten(0, 1)).reshape(x.shape[0], x.shape[1], 4))

    layers = nn.Conv2d(2, 6, 3, (1, 2), 1), nn.ReLU(), *separable(6, 4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    net, x = Net(connect, f=nn.Sequential(*layers)), example(2, 7, 2, 6, 9)
    model = load(tmp_path, net, example(rows, 4, 2, 6, 9), **way)
    assert_gives(model(x)[0], net(x))
    assert_gives(model.stream(2).step(x[:, 0]), net(x)[:, 0])


@pytest.mark.parametrize("way", [FIXED, {"free": (0, 3)}, DYNAMO], ids=["fixed", "free", "dynamo"])
def test_a_line_of_text_is_read_along_its_width(tmp_path, way):
    layers = nn.Conv2d(2, 3, (2, 3)), nn.MaxPool2d((2, 1)), nn.Conv2d(3, 4, (2, 2))
    net, x = Net(lambda n, x: n.y(swap(n.f(x)[:, :, 0])), f=nn.Sequential(*layers)), example(3, 2, 5, 11)
    model = load(tmp_path, net, example(2, 2, 5, 9), **way)
    assert_gives(model(x.permute(0, 3, 1, 2).flatten(2))[0], net(x))


def test_a_free_width_is_not_taken_for_the_width_of_the_cell(tmp_path):
    net, x = Net(lambda n, x: n.y(swap(n.f(x).mean(2))), f=nn.Conv2d(1, 4, 4)), example(3, 1, 5, 11)
    assert_gives(load(tmp_path, net, example(2, 1, 5, 9), free=(0, 3))(x[:, 0].mT)[0], net(x))


def test_the_pixels_of_an_image_as_steps(tmp_path):
    net, x = Net(lambda n, x: n.y(swap(n.f(x).flatten(2))), f=nn.Conv2d(1, 4, 3)), example(3, 1, 5, 6)
    assert_gives(load(tmp_path, net, example(2, 1, 5, 6))(x)[0], net(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_convolution_over_time_and_two_more_axes(tmp_path, dynamo):
    layers = nn.Conv3d(2, 2, (3, 2, 2), padding=(1, 0, 0)), nn.MaxPool3d((1, 2, 1))
    net, x = Net(lambda n, x: n.y(swap(n.f(x)).flatten(2)), f=nn.Sequential(*layers)), example(3, 2, 7, 3, 3)
    assert_gives(load(tmp_path, net, example(2, 2, 5, 3, 3), dynamo=dynamo)(swap(x).flatten(2))[0], net(x))


def test_groups_keep_only_their_own_weights_and_a_causal_one_streams(tmp_path):
    layers = nn.Conv1d(4, 512, 1), nn.ConstantPad1d((4, 0), 0), nn.Conv1d(512, 512, 5, groups=512), nn.Conv1d(512, 4, 1)
    net, x = Net(lambda n, x: n.y(swap(n.f(swap(x))) / 30), f=nn.Sequential(*layers)), example(2, 9, 4)
    model = load(tmp_path, net, example(2, 6, 4))
    assert spec_of(model).parameter_count < sum(part.numel() for part in net.parameters())
    stream = model.stream(2)
    assert_gives(np.stack([stream.step(x[:, step]) for step in range(9)], 1), net(x))


def test_a_norm_of_an_image_is_stored_for_one_position(tmp_path):
    net = spectrogram(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.BatchNorm2d(2))
    spec = spec_of(load(tmp_path, net, example(2, 6, 4)))
    assert [stage.scale.size for stage, _ in spec.nodes if hasattr(stage, "centre")] == [2]


def test_lengths_bound_a_norm_over_time_and_a_mirror(tmp_path):
    net, x, lengths = (
        over_time(nn.ReflectionPad1d(2), nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 5)),
        example(3, 7, 4),
        [7, 3, 5],
    )
    model = load(tmp_path, net, example(4, 4, 4))
    assert stages_of(model)[:2] == ["padding:", "group"]
    y = model(x, lengths=lengths)[0]
    for row, length in enumerate(lengths):
        assert_gives(y[row, :length], net(x[row : row + 1, :length])[0])


def with_categories(*shape):
    x = example(*shape, 4)
    x[..., 3] = x[..., 3].abs().mul(2).clamp(max=3.9)
    return x


@each_way
def test_a_column_of_categories(tmp_path, way):
    net, x = Net(categories), with_categories(3, 7)
    assert_gives(load(tmp_path, net, with_categories(4, 4), **way)(x)[0], net(x))


@pytest.mark.parametrize("number", [4, -1, np.nan])
def test_a_category_outside_its_table_is_refused_unless_it_is_padding(tmp_path, backend, number):
    load(tmp_path, net := Net(categories), with_categories(4, 4))
    model, x = lstmext.load(tmp_path / "m.onnx", backend=backend), with_categories(3, 7)
    want, x[1, 5, 3] = net(x), number
    for run in (model, lambda x: model(x[1]), lambda x: model.stream(3).step(x[:, 5])):
        with pytest.raises(InputError, match=rf"feature 3 of x holds {number}.* has 0\.\.3"):
            run(x)
    assert_gives(model(x, lengths=[7, 5, 7])[0][:, :5], want[:, :5])


def test_generated_c_refuses_such_a_category(tmp_path):
    generated, x = Generated(load(tmp_path, Net(categories), with_categories(4, 4)), tmp_path), with_categories(2, 7)
    x[1, 5, 3] = 4
    generated(x.numpy().swapaxes(0, 1))
    assert generated.statuses[0] == 0 != generated.statuses[1]


def test_several_tokens_in_a_step(tmp_path):
    net = Net(lambda n, x: n.y(n.fc.weight[x[..., 0]] + n.wide.weight.T[x[..., 1:]].sum(2)))
    x = torch.arange(42).reshape(2, 7, 3) % 4
    assert_gives(load(tmp_path, net, x[:, :5])(x)[0], net(x))


def test_a_category_that_is_computed_is_refused(tmp_path):
    with pytest.raises(ModelError, match="must go straight from an input"):
        load(tmp_path, Net(lambda n, x: n.y(n.fc.weight[(x[..., 3] * 0.3).long()])), with_categories(4, 4))


@each_way
@pytest.mark.parametrize(
    "last", [lambda n: (n - 1).clamp(min=0), lambda n: n.clamp(min=1) - 1, lambda n: F.relu(n - 1)]
)
def test_a_gather_at_a_clamped_last_step(tmp_path, last, way):
    net = Net(lambda n, x, lengths: n.y(x).gather(1, last(lengths).view(-1, 1, 1).expand(-1, 1, 4))[:, 0])
    model, x, lengths = (
        load(tmp_path, net, example(4, 4, 4), torch.tensor([4, 3, 2, 2]), **way),
        example(3, 7, 4),
        torch.tensor([7, 0, 2]),
    )
    assert_gives(model(x, lengths=lengths)[0], net(x, lengths))


def conv_lstm(n, x):
    h = c = torch.zeros_like(x[:, :1])
    for step in x.split(1, 1):
        i, f, g, o = n.f(torch.cat([step, h], 1)).chunk(4, 1)
        h = o.sigmoid() * (c := f.sigmoid() * c + i.sigmoid() * g.tanh()).tanh()
    return h


REFUSED = {
    "a ConvLSTM": (Net(conv_lstm, f=nn.Conv1d(2, 4, 3, padding=1)), "ConvLSTM"),
    "a transposed convolution": (over_time(nn.ConvTranspose1d(4, 4, 2)), "ConvTranspose"),
    "an unknown operator before an image": (spectrogram(nn.Upsample(scale_factor=2), nn.Conv2d(1, 1, 5)), "Resize"),
    "an unknown operator after a window": (
        Net(lambda n, x: n.y(swap(n.f(swap(x)).tan())), f=nn.Conv1d(4, 4, 2)),
        "Tan",
    ),
    "a window that is too long for the other axis": (
        Net(lambda n, x: n.y(swap(n.f(swap(x))).cumsum(1)), f=nn.Conv1d(4, 4, 5)),
        "CumSum",
    ),
    "a cell inside a step": (
        Net(lambda n, x: n.b(n.y(x.repeat(1, 1, 3).reshape(-1, 3, 4))[:, -1].reshape(x.shape))[0]),
        "inside each step",
    ),
}


@each_way
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_true_cause(tmp_path, name, way):
    net, cause = REFUSED[name]
    with pytest.raises(ModelError) as refusal:
        load(tmp_path, net, example(3, 6, 4), **way)
    assert cause in str(refusal.value).partition("Not supported in this graph")[0].partition("The file holds")[0]


def test_an_arg_max_across_a_batch_of_one_row_is_refused(tmp_path):
    with pytest.raises(ModelError, match="across the batch axis"):
        load(tmp_path, Net(lambda n, x: n.y(x) + x.argmax(0, True)), example(1, 5, 4))


def test_a_mirror_shows_the_steps_that_are_cropped(tmp_path):
    net, x = over_time(nn.ReflectionPad1d((4, -2))), example(2, 6, 4)
    assert_gives(load(tmp_path, net, example(2, 9, 4), **FREE)(x)[0], net(x))


def test_a_causal_2d_convolution_streams_after_another_layer(tmp_path):
    net = spectrogram(nn.Conv2d(1, 3, 1), nn.Tanh(), nn.ZeroPad2d((0, 0, 2, 0)), nn.Conv2d(3, 1, 3, padding=(0, 1)))
    stream, x = load(tmp_path, net, example(2, 5, 4), **FREE).stream(2), example(2, 7, 4)
    assert_gives(np.concatenate([stream.feed(x[:, :3]), stream.feed(x[:, 3:])], 1), net(x))


def test_an_image_in_the_files_shape_is_refused_with_the_way_to_ours(tmp_path):
    net, x = Net(lambda n, x: n.y(swap(n.f(x)[:, :, 0])), f=nn.Conv2d(2, 4, 3)), example(2, 2, 3, 9)
    for model in (load(tmp_path, net, x), lstmext.from_torch(net, x)):
        with pytest.raises(InputError, match="time on axis 3") as refusal:
            model(x)
        ours = eval(str(refusal.value).rpartition(" as ")[2], {"np": np, "x": x.numpy()})
        assert_gives(model(ours)[0], net(x))
