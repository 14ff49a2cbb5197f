import unicodedata

import pytest

from modelpool.runtime import LoadError
from modelpool.runtime.core.settings import PoolOptions, read_settings
from modelpool.runtime.lifecycle.policy import AdminRequests
from modelpool.runtime.sources.scanner import Scanner
from modelpool.runtime.sources.source import resolve


def scan(root, files, *sources):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    listings = Scanner([resolve(source.format(root)) for source in sources or ["{}"]], PoolOptions()).scan()
    return {name: sorted(listing.versions) for name, listing in listings.items()}


def test_a_folder_may_mix_layouts(tmp_path):
    files = ["a.onnx", "B.ONNX", "b2/Model.onnx", "c/1/model.onnx", "c/010/model.onnx/model.onnx", "c/x/model.onnx"]
    ignored = ["notes.txt", "config.json", ".partial.onnx", "..data/a.onnx", "d/other.onnx"]
    accented = unicodedata.normalize("NFD", "café au lait.onnx")
    found = scan(tmp_path, [*files, *ignored, accented])
    assert found == {"a": [1], "B": [1], "b2": [1], "c": [1, 10], "café au lait": [1]}


def test_a_source_can_be_named(tmp_path):
    files = ["m/1/model.onnx", "m/2/model.onnx", "k=v.onnx"]
    found = scan(tmp_path, files, "{}/m", "other={}/m", "{}/k=v.onnx", "x={}/k=v.onnx")
    assert found == {"m": [1, 2], "other": [1, 2], "k=v": [1], "x": [1]}
    with pytest.raises(LoadError, match="several models"):
        scan(tmp_path, [], "x={}")


def test_two_models_with_one_name(tmp_path):
    with pytest.raises(LoadError, match=r'named "a": .*a/model\.onnx and .*a\.onnx'):
        scan(tmp_path, ["a.onnx", "a/model.onnx"])


@pytest.mark.parametrize(("source", "cause"), [("nowhere.onnx", "doesn't exist"), ("hf://just", "expected hf://")])
def test_a_wrong_source(source, cause):
    with pytest.raises(LoadError, match=cause):
        resolve(source)


def test_a_pin_is_never_replaced_by_another_version():
    preference = AdminRequests().preference
    assert preference({1, 10, 2}, None) == [10, 2, 1]
    assert preference({1, 10, 2}, 2) == [2, 10, 1]
    assert preference({1, 10}, 2) == []


def test_a_settings_file_overrides_the_flags(tmp_path):
    (tmp_path / "m.toml").write_bytes(b'\xef\xbb\xbfMax-Queue = 7\r\nbatching = "OFF"\r\n')
    settings = read_settings(tmp_path / "m.toml", PoolOptions(max_queue=1, clones=3))
    assert (settings.max_queue, settings.batching, settings.clones) == (7, "off", 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("clone = 2", 'did you mean "clones"'),
        ("port = 1", 'unknown setting "port"'),
        ("clones = 0", "greater than or equal to 1"),
        ("clones = true", "expected a number"),
        ("clones = ", "not valid TOML"),
    ],
)
def test_a_wrong_settings_file(tmp_path, text, cause):
    (tmp_path / "m.toml").write_text(text)
    with pytest.raises(LoadError, match=rf"m\.toml: .*{cause}"):
        read_settings(tmp_path / "m.toml", PoolOptions())


@pytest.mark.parametrize(
    ("files", "versions", "hint"),
    [
        (["m/v1/model.onnx", "m/V2/model.onnx"], [1, 2], None),
        (["m/1/fraud.onnx"], [1], None),
        (["m/v1/model.onnx", "m/v1/model_int8.onnx"], [1], None),
        (["m/v1/model.onnx", "m/2/model.onnx"], [2], '"m/v1/model.onnx" is not served; move it to "m/1/model.onnx"'),
        (["m/0.1/model.onnx"], [], '"m/0.1/model.onnx" is not served; move it to "m/1/model.onnx"'),
        (["m/1/a.onnx", "m/1/b.onnx"], [], '"m/1/a.onnx" is not served; move it to "m/1/model.onnx"'),
        (["m/1/model.onnx", "m/2/fraud.onnx"], [1], '"m/2/fraud.onnx" is not served; move it to "m/2/model.onnx"'),
        (["m/1/model.onnx", "m/1/spare.onnx"], [1], None),
    ],
)
def test_a_folder_that_is_nearly_right(tmp_path, caplog, files, versions, hint):
    assert scan(tmp_path, files) == {"m": versions}
    assert caplog.messages == ([hint] if hint else [])


def test_a_stray_file_changes_nothing_in_a_models_own_folder(tmp_path):
    assert scan(tmp_path, ["m/1/model.onnx", "m/2/model.onnx", "m/exports/2024/best.onnx"], "{}/m") == {"m": [1, 2]}
    assert scan(tmp_path, ["n/1/fraud.onnx"], "{}/n") == {"n": [1]}
