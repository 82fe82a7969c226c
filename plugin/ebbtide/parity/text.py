"""Reads the text that supplies a run's prompts and its perplexity."""

import io
import json
from pathlib import Path
from pydoc_data.topics import topics

from ebbtide.harness.reports import CommandError

ADVICE = "It may be binary, or in another encoding; save it as UTF-8"


def read_text(path: Path | None) -> str:
    """Reads UTF-8, UTF-16 or UTF-32 with any line ends. The default is Python's help topics."""
    if path is None:
        return "\n".join(topics.values())
    try:
        raw = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        encoding = error.encoding.upper()
        raise CommandError(f"{path} is not {encoding}, at byte {error.start}. {ADVICE}") from None
    if "\0" in text:
        raise CommandError(f"{path} has NUL characters. {ADVICE}")
    if not text.strip():
        raise CommandError(f"{path} is empty")
    return text
