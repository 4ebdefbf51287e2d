"""What users hand to the benchmarks: gradient files, shapes and quantities."""

import gzip
import io
import math
import pickle
import zipfile
from argparse import ArgumentTypeError

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import bpscompress as bps
from bpscompress.bench import units
from bpscompress.bench.datasets import fashion_mnist
from bpscompress.bench.gradients import read_gradients
from bpscompress.bench.shapes import read_model
from commands import slow
from reference import gradient

X = gradient(60, 0).reshape(6, 10)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name.replace("_", "."), data)
    return file.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_float_array_is_read_whatever_its_layout(tmp_path, save):
    arrays = {"a/b.weight": np.asfortranarray(X), "half": X.astype(">f2"), "one": np.float64(3)}
    (tmp_path / "g.npz").write_bytes(saved(save, **arrays, empty=np.zeros((0, 3), "f4")))
    found = read_gradients(tmp_path / "g.npz")
    assert list(found) == [*arrays, "empty"]
    for name, x in arrays.items():
        assert_array_equal(found[name], x)
        assert found[name].dtype.isnative


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"0.1,0.2\n", "not a .npy or .npz"),
        (pickle.dumps(Trap()), "is a pickle"),
        (saved(np.save, np.array([Trap()])), "holds pickled objects"),
        (saved(np.savez, fine=X, w={"w": Trap()}), "'w' holds pickled objects"),
        (zipped(data_pkl=pickle.dumps(Trap())), "as torch.save writes"),
        (zipped(notes_txt="hello"), "'notes.txt', which is no array"),
        (zipped(w_npy="hello, world"), "damaged"),
        (saved(np.save, X)[:-3], "takes 240 bytes, and 237 follow"),
        (saved(np.save, X) * 2, "takes 240 bytes, and 608 follow"),
        (saved(np.save, X).replace(b"(6, 10), }" + b" " * 12, b"(6000000000000, 10), }"), "takes"),
        (saved(np.save, X)[:20], "damaged"),
        (saved(np.savez, w=X)[:-30], "damaged"),
        (saved(np.savez, w=X).replace(X[3].tobytes(), X[4].tobytes()), "damaged.*CRC"),
        (saved(np.savez, w=X, step=np.int64(7)), "'step' holds int64"),
        (saved(np.save, X.astype("c8")), "holds complex64"),
        (saved(np.save, np.array(["a"])), "holds <U1"),
        (saved(np.savez, w=np.r_[1, np.nan]), "'w' holds NaN or Inf"),
        (saved(np.savez, w=np.r_[1, -1e300]), "'w' holds NaN or Inf"),
        (saved(np.savez), "holds no gradients"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_gradients_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "g.npz").write_bytes(content)
    with pytest.raises(bps.ConfigError, match=rf"g\.npz.*{message}"):
        read_gradients(tmp_path / "g.npz")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save", [np.savez, *(pytest.param(save, marks=slow) for save in (np.save, np.savez_compressed))]
)
@settings(max_examples=300)
@given(damage=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_the_arrays_or_a_clear_error(tmp_path_factory, save, damage):
    content = bytearray(saved(save, X))
    for place, byte in damage:
        content[place % len(content)] = byte
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    try:
        (found,) = read_gradients(path).values()
    except bps.ConfigError:
        return
    assert found.nbytes == X.nbytes
    if save is not np.save:  # which has no checksum
        assert_array_equal(found, X)


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("resnet50", 161, 25_557_032),
        ("transformer", 148, 124_439_808),
        ("gpt2", 148, 124_439_808),
        ("llama-1b", 146, 1_235_814_400),
    ],
)
def test_built_in_models_have_the_published_sizes(name, tensors, elements):
    metadata = read_model(name).values()
    assert (len(metadata), sum(math.prod(shape) for _, shape in metadata)) == (tensors, elements)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"é": [3, 4.0],\r\n "b": 5, "c": []}', "[[3, 4], [5], []]"])
def test_shapes_are_read_as_editors_save_them(tmp_path, text, encoding):
    (tmp_path / "m.JSON").write_bytes(text.encode(encoding))
    metadata = read_model(str(tmp_path / "m.JSON"))
    assert [shape for _, shape in metadata.values()] == [(3, 4), (5,), ()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'w': (3, 4)}", "is not JSON: .*line 1"),
        ('{"w": [3], "w": [4]}', "'w' is given twice"),
        ("{}", "one shape or more"),
        ("[3, 4]", "one shape or more"),
        *[
            (f'{{"w": {bad}}}', "'w' is")
            for bad in ("[3, -1]", "[1.5]", '"3x4"', "[true]", "[NaN]")
        ],
        ('{"w": [1e9, 1e9]}', "has more than"),
    ],
)
def test_bad_shapes_are_named(tmp_path, text, message):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(bps.ConfigError, match=message):
        read_model(str(tmp_path / "m.json"))


def test_a_misspelt_model_and_a_missing_file_are_told_apart():
    with pytest.raises(bps.ConfigError, match="did you mean 'resnet50'"):
        read_model("resnet-50")
    with pytest.raises(bps.ConfigError, match=r"cannot read no\.npz: No such file"):
        read_model("no.npz")


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        *[(units.link, text, 1e9) for text in ("1gbit", "1 Gbit/s", "1Gbps", "1G", "1000mbit")],
        (units.link, "2.5GbE", 2.5e9),
        (units.link, "Loopback", None),
        (units.seconds, "200ms", 0.2),
        (units.seconds, "1.5 s", 1.5),
        (units.seconds, "0", 0),
        (units.elements, "25.6M", 25_600_000),
        (units.elements, "1e6", 1_000_000),
    ],
)
def test_quantities_are_read_as_typed(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *[(units.link, text) for text in ("1000", "1GB/s", "125MBps", "1GB", "0gbit", "fast")],
        *[(units.seconds, text) for text in ("200", "-1s", "1e999s", "2min")],
        *[(units.elements, text) for text in ("0", "1.5", "many")],
    ],
)
def test_an_ambiguous_quantity_is_refused(parse, text):
    with pytest.raises(ArgumentTypeError, match="must be"):
        parse(text)


def test_missing_or_damaged_images_are_named(tmp_path):
    with pytest.raises(bps.ConfigError, match="is missing: install Debian's dataset-fashion-mnist"):
        fashion_mnist(tmp_path, "train")
    for content in (b"junk", gzip.compress(bytes(40))):
        (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
        with pytest.raises(bps.ConfigError, match="train-images-idx3-ubyte"):
            fashion_mnist(tmp_path, "train")
