import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotyard import ClusterUnavailable, InvalidRequest
from slotyard.wire.access import (
    Access,
    NoAccessFile,
    find_access,
    home,
    join_address,
    read_access,
    split_address,
)

hosts = st.ip_addresses().map(str) | st.sampled_from(["localhost", "lab-5.example", "job_manager"])
ports = st.integers(1, 65535)
GOOD = {"address": "127.0.0.1:7070", "token": "secret"}


def read(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return read_access(Path(file.name))


@given(hosts, ports)
def test_address_splits_as_it_was_joined(host, port):
    assert split_address(join_address(host, port)) == (host, port)


@settings(max_examples=30)
@given(hosts, ports, st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1), st.booleans())
def test_saved_file_is_private_and_reads_back(host, port, token, tls):
    access = Access(join_address(host, port), token, "-----BEGIN CERTIFICATE-----\nAA==\n" * tls)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "access.json")

        access.save(path)

        assert (read_access(path), path.stat().st_mode & 0o777) == (access, 0o600)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_saved_on_windows_or_with_more_fields_is_read(encoding):
    text = json.dumps(GOOD | {"dashboard": "later", "version": "1"}, indent=2).replace("\n", "\r\n")

    assert read(text.encode(encoding)) == Access(**GOOD)


@given(
    st.sampled_from(["address", "token", "ca", "version"]),
    st.sampled_from([7070, 1.5, ["a"], {"a": 1}, "two words", "é"]),
)
def test_malformed_field_is_named_and_the_token_is_not_shown(field, value):
    with pytest.raises(InvalidRequest, match=field) as caught:
        read(json.dumps(GOOD | {field: value}).encode())

    assert "secret" not in str(caught.value)


@given(st.binary(max_size=30))
def test_other_content_is_refused(data):
    with pytest.raises(InvalidRequest, match="is not an access file"):
        read(data)


@pytest.mark.parametrize("address", ["host", "host:0", "host:65536", "::1:70", "http://host:70", ":70"])
def test_malformed_address_is_refused(address):
    with pytest.raises(InvalidRequest, match="HOST:PORT"):
        split_address(address)


def test_flag_comes_before_variable_and_variable_before_home(tmp_path, monkeypatch):
    home().mkdir()
    for path in (home() / "access.json", tmp_path / "variable", tmp_path / "flag"):
        Access("127.0.0.1:1", path.name).save(path)

    assert find_access().token == "access.json"
    monkeypatch.setenv("SLOTYARD_ACCESS", str(tmp_path / "variable"))
    monkeypatch.setenv("SLOTYARD_ADDRESS", "127.0.0.1:2")
    assert find_access() == Access("127.0.0.1:2", "variable")
    assert find_access(tmp_path / "flag", "127.0.0.1:3") == Access("127.0.0.1:3", "flag")


def test_only_a_user_who_names_no_cluster_may_get_a_temporary_one(tmp_path):
    with pytest.raises(NoAccessFile):
        find_access()
    for named in ({"path": tmp_path / "absent"}, {"address": "127.0.0.1:1"}):
        with pytest.raises(ClusterUnavailable) as caught:
            find_access(**named)
        assert not isinstance(caught.value, NoAccessFile)
