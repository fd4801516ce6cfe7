"""What `pinnedctl report` reads, what it refuses, and where the page goes."""

import hashlib
import json
import os
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import dumps
from tool import SAMPLE, check_refusal, main, output, run


def page_of(contents: bytes) -> str:
    Path("dump.json").write_bytes(contents)
    return output("report", "dump.json", "-o", "-")


def check_refused(source: object, cause: str, **options: Any) -> None:
    Path("old.html").write_text("precious")
    start = time.monotonic()
    check_refusal(run("report", source, "-o", "old.html", **options), cause)
    assert time.monotonic() - start < 20 and Path("old.html").read_text() == "precious"


def changed(path: str, value: object) -> dumps.Json:
    """The sample with another value at a path such as pools.0.name. Ellipsis removes it."""
    dump = dumps.sample()
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
    inner: Any = dump
    for step in steps:
        inner = inner[step]
    if value is ...:
        del inner[last]
    else:
        inner[last] = value
    return dump


def test_report_opens_the_sample_of_version_1_as_it_was_first_written() -> None:
    assert (
        hashlib.sha256(SAMPLE.read_bytes()).hexdigest()
        == "53f3a0525dd30f384b9748f4613fb6943a6f0f2e2b586a618eb87e1e66175f32"
    )
    assert page_of(SAMPLE.read_bytes()).count("<section class=pool") == 7


def test_report_is_the_same_however_the_dump_was_saved_again() -> None:
    text, dump = SAMPLE.read_text(), dumps.sample()
    plain = json.dumps(dump, indent="\t", sort_keys=True, ensure_ascii=False)
    as_doubles = json.dumps(json.loads(text, parse_int=lambda digits: int(float(digits))))
    forms = [each.encode() for each in (plain, as_doubles, text.replace("\n", "\r\n"), f"\n {text}\n\n")]
    forms += [f"\ufeff{plain}".encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    assert {page_of(form) for form in forms} == {page_of(text.encode())}


def test_report_ignores_fields_and_shows_words_that_it_does_not_know() -> None:
    later = json.loads(SAMPLE.read_text(), object_hook=lambda known: {"later": [{"a": "[" * 99}, -1.5]} | known)
    assert page_of(json.dumps(later).encode()) == page_of(SAMPLE.read_bytes())
    for path in "pools.0.kind", "pools.0.status", "pools.0.regions.0.backing", "registrations.0.backing", "library":
        assert "<bdi>&lt;new&gt;</bdi>" in page_of(json.dumps(changed(path, "<new>")).encode()), path


def test_report_refuses_what_is_not_a_dump() -> None:
    whole = SAMPLE.read_bytes()
    cases = [
        (b"", "it is empty"),
        (b"\x7fELF\x02\x01" + bytes(100), "not a dump"),
        (b'["pinned-dump", 1]', "not a dump"),
        (b'{"name": "package"}', "not a dump"),
        (b'{"later":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"," + whole[1:], "nests more than 32 deep"),
        (whole + whole, "line 91 column 1: trailing characters"),
        (whole.replace(b'"pid"', b'"pid":1,"pid"'), "duplicate field `pid`"),
        (b'{"format": "pinned-dump", "version": 2, "pools": 7}', "version 2, and this pinnedctl reads up to 1"),
        *((whole[:length], "cut short") for length in range(1, len(whole) - 1, 401)),
    ]
    for contents, cause in cases:
        Path("dump.json").write_bytes(contents)
        check_refused("dump.json", cause)
    check_refused(".", "Is a directory")
    check_refused("absent\x1b[2J", "No such file")


def test_report_refuses_a_damaged_dump_and_names_the_damage() -> None:
    block, second = "pools.0.blocks.0.", dumps.sample()["pools"][0]["blocks"][1]
    cases = [
        ("version", ..., "no version"),
        ("version", "1", "invalid type"),
        ("pools", ..., "missing field `pools`"),
        ("pools.0", None, "expected a pool"),
        ("pools.0.name", 7, "expected a string"),
        (block + "size", -1, "-1"),
        (block + "size", 1.5, "floating point"),
        (block + "size", 0, "has no size"),
        (block + "size", 2**64 - 1, "runs past the last address"),
        (block + "size", 1 << 30, f"pool 1 (staging): the block at {second['address']} overlaps"),
        (block + "size", 256, "do not cover the regions"),
        (block + "requested", 1 << 40, "smaller than what was requested"),
        (block + "state", "free", "in_use_bytes is"),
        (block + "state", "\x1b[2J" + "x" * 100_000, "unknown variant"),
        (block + "address", 4096, "invalid type"),
        (block + "address", "0x1" + "0" * 16, "16 hexadecimal digits"),
        ("pools.0.blocks.1", ..., f"exactly, at {second['address']}"),
        ("pools.0.regions", [], "do not cover the regions"),
        ("pools.0.regions.0.size", 1 << 30, "overlaps"),
        ("pools.0.regions.0.huge_bytes", 2**64 - 1, "huge_bytes"),
        ("pools.0.leaving_bytes", 2**64 - 1, "cached_bytes is"),
        ("pools.0.stats.held_bytes", 1, "held_bytes is 1, but"),
        ("pools.0.stats.requested_bytes", 1 << 40, "requested_bytes is above"),
        ("pools.0", ..., "the process: in_use_bytes is"),
        ("leftover_bytes", 1, "the process: held_bytes is"),
        ("registrations.0", ..., "registered_bytes is"),
        ("devices.0.stats.graph_bytes", 1, "GPU 0: graph_bytes is above"),
    ]
    for path, value, cause in cases:
        check_refused(dumps.save(changed(path, value)), cause)


def test_report_draws_the_largest_values_that_add_up() -> None:
    dump = dumps.process(dumps.pool("vast", [("in_use", 1), ("free", 2**63), ("quarantined", 2**62), ("free", 1)]))
    dump["pools"][0]["stats"] |= {"hits": 2**64 - 1, "misses": 2**64 - 1}
    page = output("report", dumps.save(dump | {"unix_time_ms": 2**64 - 1}), "-o", "-")
    assert "8388608\xa0TiB" in page and "9999-12-31" in page and "NaN" not in page


def test_report_refuses_a_dump_past_the_stated_size_and_an_endless_stream() -> None:
    assert "256 MiB" in output("report", "--help")
    with open("large.json", "wb") as large:
        large.truncate(256 * dumps.MIB + 1)
    check_refused("large.json", "larger than 256 MiB")
    with subprocess.Popen(["yes", '{"pools": ['], stdout=subprocess.PIPE) as endless:
        check_refused("-", "larger than 256 MiB", stdin=endless.stdout)


def test_report_stays_small_for_any_number_of_blocks_pools_and_registrations() -> None:
    assert len(output("report", dumps.save(dumps.process(dumps.churned("one", 150_000))), "-o", "-")) < 250_000
    dump = dumps.process(*(dumps.churned("x" * 5000, 5000 if place < 30 else 5) for place in range(2000)))
    first = dumps.sample()["registrations"][1]
    dump["registrations"] = [first | {"address": hex(place << 20), "size": 1024} for place in range(1, 2069)]
    dump["stats"]["registered_bytes"] = 2068 * 1024
    page = output("report", dumps.save(dump), "-o", "-")
    assert len(page) < 1_500_000 and "Only the 24 largest pools are drawn" in page
    assert "1,900 smaller pools" in page and "2,048 smaller registrations, with 2\xa0MiB" in page


def test_report_goes_beside_the_dump_or_where_it_is_told() -> None:
    page = page_of(SAMPLE.read_bytes())
    assert run("report", "dump.json").stderr == 'wrote "dump.html"\n' and Path("dump.html").read_text() == page
    Path("dump.html").write_text("older")
    assert output("report", "-", "-o", "dump.html", input=SAMPLE.read_text()) == ""
    assert Path("dump.html").read_text() == page == output("report", "-", input=SAMPLE.read_text())
    assert sorted(os.listdir()) == ["dump.html", "dump.json"]
    with open("dump.json") as opened:
        assert output("report", "/dev/stdin", stdin=opened) == page
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        assert output("report", dumps.save(dumps.sample(), f"{shared}/a.json")) == "" and "a.html" in os.listdir(shared)


def test_report_never_overwrites_the_dump() -> None:
    dump = dumps.save(dumps.sample(), "dump.html")
    before = dump.read_bytes()
    os.symlink(dump, "soft")
    os.link(dump, "hard")
    for arguments in [dump], [dump, "-o", "./dump.html"], [dump, "-o", "soft"], ["soft", "-o", "hard"]:
        check_refusal(run("report", *arguments), "would overwrite the dump")
    with dump.open("r+") as opened:
        check_refusal(run("report", "-", "-o", dump, stdin=opened), "would overwrite the dump")
        check_refusal(run("report", dump, "-o", "-", stdout=opened), "would overwrite the dump")
    assert dump.read_bytes() == before


def test_report_keeps_the_old_page_if_the_new_one_cannot_be_written() -> None:
    def fill_the_disk() -> None:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    check_refused(SAMPLE, "File too large", preexec_fn=fill_the_disk)
    check_refusal(run("report", SAMPLE, "-o", "absent/page.html"), 'cannot write "absent/page.html"')
    check_refusal(run("report", SAMPLE, "-o", "."), "Is a directory")
    assert os.listdir() == ["old.html"]


if __name__ == "__main__":
    main(globals())
