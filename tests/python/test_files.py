import pytest

from turbo.errors import Error, ModelError
from turbo.files import read_json, read_text, typed_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_an_editor_saved_it(tmp_path, encoding, newline):
    text = '{\n  "name": "café 天气"\n}\n'
    (tmp_path / "a.json").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a.json") == text
    assert read_json(tmp_path / "a.json") == {"name": "café 天气"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"a": 1\r\n"b": 2}', "a.json, line 3, column 1: invalid JSON"),
        (b'{"a": [1,\n]}', "a.json, line .*trailing comma"),
        (b'// mine\n{"a": 1}', "a.json, line 1, .*no comments"),
        (b'```json\n{"a": 1}\n```', "a.json, line 1, .*code fence"),
        (b"{%- for message in messages %}", "a.json, line 1, .*as chat_template.jinja"),
        (b'{\n"a": "caf\xe9"}', "a.json, line 2: this is not UTF-8"),
        ("{}".encode("utf-16-le"), "a.json holds NUL bytes"),
        (b" \n", "a.json is empty"),
        (b"[1]", "a.json: expected a JSON object, found list"),
        (b"[" * 200_000, "a.json: invalid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a.json is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_place_and_the_cause(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_json(tmp_path / "a.json")


def test_a_file_that_cannot_be_opened_raises_the_callers_kind_of_error(tmp_path):
    (tmp_path / "link").symlink_to("gone")
    for name, message in [("absent", "absent is missing"), ("link", "link to gone"), ("", "Is a directory")]:
        with pytest.raises(Error, match=message) as raised:
            read_text(tmp_path / name, Error)
        assert raised.type is Error


def test_a_typed_path_expands_the_home_folder_and_keeps_its_links(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("blobs/0123")
    assert typed_path("~/link/") == typed_path("link") == tmp_path / "link"
