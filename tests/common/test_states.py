import fcntl
import os
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given, strategies as st

from splitaudit_common.config import ModelConfig, NodeConfig, Preprocessing
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import InputError, IntegrityError, NodeError
from splitaudit_common.files import locked, replacing
from splitaudit_common.models.half import Half
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.runtimes.torch_runtime import TorchRuntime
from splitaudit_common.states.provenance import ProvenanceLog
from splitaudit_common.states.store import Store
from splitaudit_server.registry import RegistryService
from support import FIXTURES

CONFIG = ModelConfig(
    source="compact-cnn", cut="block2", classes=("a", "b"), preprocessing=Preprocessing(shape=(1, 8, 8))
)


@pytest.fixture(scope="module")
def half():
    return Half(CONFIG, "edge")


@pytest.fixture(scope="module")
def state(half):
    return half.adopt(
        {
            name: (torch.arange(torch.Size(entry.shape).numel()) / 64)
            .reshape(entry.shape)
            .to(getattr(torch, entry.dtype))
            for name, entry in half.layout.tensors.items()
        }
    )


def test_a_state_has_one_id_in_any_memory_layout(half, state):
    assert state.id == "490e70c64f7d821c4f75ae0e488630385f5d1670a34cb326eea7f38f6b10162a"
    module = half.bind(state, private=True)
    assert not module.block2.conv.weight.is_contiguous()
    assert half.capture(module).id == state.id


def test_epsilon_changes_the_id_and_no_tensor_digest(half, state):
    module = half.bind(state)
    module.block1.bn.eps = 1e-3
    changed = half.capture(module)
    assert changed.id != state.id
    assert changed.manifest.tensors == state.manifest.tensors


def test_a_flipped_bit_in_a_stored_state_is_named(state, tmp_path):
    store = Store(tmp_path)
    store.put(state, ())
    assert store.get(state.id)[0].tensors["block1.bn.num_batches_tracked"].shape == ()
    [file] = (tmp_path / "states").iterdir()
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)
    with pytest.raises(IntegrityError, match=r"block2\.conv\.weight does not match its hash"):
        store.get(state.id)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(path) as file:
        file.write(b"new" * (1 // 0))
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


@pytest.fixture
def log_file(tmp_path):
    log = ProvenanceLog(tmp_path / "log")
    for note in ("one", "two", "three"):
        log.append("import", note=note)
    return tmp_path / "log"


def test_a_log_survives_a_torn_last_line(log_file):
    log_file.write_bytes(log_file.read_bytes() + b'{"entry": {"for')
    ProvenanceLog(log_file).append("import", note="four")
    assert [entry.note for entry in ProvenanceLog(log_file).entries()] == ["one", "two", "three", "four"]


@pytest.mark.parametrize("word", ["one", "three"])
def test_an_edited_log_entry_is_found(log_file, word):
    log_file.write_text(log_file.read_text().replace(word, "other"))
    with pytest.raises(IntegrityError, match="does not match its hash"):
        ProvenanceLog(log_file)


def test_a_removed_log_entry_is_found(log_file):
    log_file.write_text("".join(log_file.read_text().splitlines(keepends=True)[::2]))
    with pytest.raises(IntegrityError, match="entry 1 does not follow"):
        ProvenanceLog(log_file)


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(FIXTURES / "format-1" / "server", tmp_path / "server")
    return read_toml(NodeConfig, tmp_path / "server" / "node.toml")


def test_a_store_of_format_1_opens_whole(stored):
    node = Node(stored, TorchRuntime(Half(stored.model, "server")))
    [served] = node.measure().served
    RegistryService(node)
    assert not (stored.store / "registry.json").exists()
    registry = RegistryService(node).registry
    assert served.state == served.version.server and served.version.digest() in registry.versions
    assert {entry.event for entry in node.log.entries()} == {"derive", "activate", "drop"}
    assert [node.state(name).id for name in node.store.ids()] == list(node.store.ids())


def test_a_changed_forward_is_caught_by_the_sample_output(stored):
    half = Half(stored.model, "server")
    half._template.block3.relu = torch.nn.Tanh()
    with pytest.raises(IntegrityError, match="code of compact-cnn has changed"):
        Node(stored, TorchRuntime(half))


def test_a_store_is_not_served_under_other_preprocessing(stored):
    other = stored.model.model_copy(update={"preprocessing": Preprocessing(shape=(1, 8, 8), mean=(0.5,))})
    with pytest.raises(InputError, match="preprocessing"):
        Node(stored, TorchRuntime(Half(other, "server")))


@pytest.fixture(scope="module")
def state_file(state, tmp_path_factory):
    (store := Store(tmp_path_factory.mktemp("store"))).put(state, (0.25, 3.0))
    [path] = store.folder.glob("states/*")
    return store, path, path.read_bytes()


@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=3))
def test_a_changed_manifest_is_named_or_changes_nothing(state, state_file, place, written):
    store, path, content = state_file
    at = place % (8 + int.from_bytes(content[:8], "little"))
    path.write_bytes(content[:at] + written + content[at + len(written) :])
    with suppress(IntegrityError):
        found, sample_output = store.get(state.id)
        assert (found.manifest, sample_output) == (state.manifest, (0.25, 3.0))


def test_any_flipped_bit_in_a_log_is_found(log_file):
    content = log_file.read_bytes()
    for place in range(content.rindex(b"\n", 0, -1), len(content)):
        log_file.write_bytes(
            content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]
        )
        with pytest.raises(IntegrityError, match=r"entry \d of"):
            ProvenanceLog(log_file)


def test_scratch_memory_counts_a_shared_tensor_once(state):
    size = sum(tensor.nbytes for tensor in state.tensors.values())
    lease, [name, *_] = Lease("", 1.5 * size / 2**20), state.tensors
    lease.add(Scratch(state, "import"))
    lease.add(Scratch(state.replacing({name: state.tensors[name][:1] + 1}), "derive"))
    other = state.replacing({key: tensor + 1 for key, tensor in state.tensors.items()})
    with pytest.raises(NodeError, match="scratch_mib"):
        lease.add(Scratch(other, "import"))
    for each in list(lease.states):
        lease.remove(each)
    assert lease.add(Scratch(other, "import")) == other.id


def test_a_lock_is_taken_on_a_file_that_is_open_for_writing_as_nfs_demands(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(fcntl, "flock", lambda file, _: modes.append(fcntl.fcntl(file, fcntl.F_GETFL)))
    with locked(tmp_path / "lock"):
        assert [mode & os.O_ACCMODE for mode in modes] == [os.O_RDWR]
