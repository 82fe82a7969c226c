"""The files that `ebbtide parity --text` reads and refuses."""

import pytest

from ebbtide.harness.reports import CommandError
from ebbtide.parity.text import read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["\ufeff", ""], ids=["marked", "unmarked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_files_as_editors_save_them(encoding, mark, newline, tmp_path):
    (tmp_path / "text").write_bytes(f"{mark}né{newline}b".encode(encoding))
    assert read_text(tmp_path / "text") == "né\nb"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ("\ufeff \r\n".encode("utf-16-le"), "is empty"),
        ("да no".encode("utf-16-le"), "has NUL characters.*save it as UTF-8"),
        (bytes(64), "has NUL characters. It may be binary"),
        ("\ufeffcut".encode("utf-16-le")[:-1], "is not UTF-16-LE, at byte 6"),
        ("né ".encode("latin-1"), "is not UTF-8, at byte 1.*save it as UTF-8"),
    ],
)
def test_text_files_that_cannot_be_used(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(CommandError, match=message):
        read_text(tmp_path / "text")
