"""An edge's data, changed between scans. These run in memory, with no node and no socket."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from one_edge import KEY, NONCE, Edge
from PIL import Image

from photos import TESTS, path_of, pixels, retouched
from rig import png
from splitaudit_common.errors import InputError
from splitaudit_common.evidence import requests
from splitaudit_common.evidence.questions import Forget
from splitaudit_edge.locating import Locator
from splitaudit_edge.splits import key_of


def save(root, path, image):
    (file := root / "data" / path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(file)
    return file


@pytest.fixture
def folder(tmp_path):
    for number in range(30):
        save(tmp_path, path_of(number), pixels(number))
    for number in TESTS:
        save(tmp_path, path_of(number, split="test"), pixels(number))
    return Edge(tmp_path, "data")


def edited(number):
    return retouched(number)


def test_a_roster_is_not_free_while_a_trained_sample_has_gone(folder, tmp_path):
    trained = folder.roster().roster
    (original := tmp_path / "data" / path_of(3)).unlink()
    save(tmp_path, path_of(3, "renamed"), edited(3))
    folder.open(path_of(3, "renamed"))
    again = folder.roster(within=trained)
    assert (again.samples, again.deleted, folder.account(trained, again.roster).free) == (
        29,
        1,
        (again.roster,),
    )

    (tmp_path / "data" / path_of(4)).unlink()
    assert folder.account(again.roster).free, (
        "what goes after the request came is no earlier form of its record"
    )
    original.write_bytes(png(pixels(3)))
    assert folder.account(trained).free, "what has come back stands beside the named record"


@pytest.mark.parametrize("suffix", ["png", "bmp"])
@pytest.mark.parametrize("after_a_gap", [False, True])
def test_an_erased_file_stays_out_when_it_is_altered(folder, tmp_path, suffix, after_a_gap):
    folder.erase(path_of(3))
    (tmp_path / "data" / path_of(3)).unlink()
    if after_a_gap:
        folder.scan()
        folder.restart()
    file = save(tmp_path, path_of(3).replace("png", suffix), edited(3))
    assert not folder.would_train_on(edited(3))
    folder.erasing().delete_originals(["one"], on_legal_hold=())
    account = folder.account()
    assert (file.exists(), account.altered, account.in_source, account.cached) == (True, 1, 1, 0)

    folder.relocate(str(file.relative_to(tmp_path / "data")))
    folder.erasing().delete_originals(["one"], on_legal_hold=())
    assert (file.exists(), folder.account().in_source, folder.account().deleted) == (False, 0, 1)


def test_a_name_is_free_again_once_its_file_was_deleted_or_the_operator_says_so(folder, tmp_path):
    folder.erase(path_of(3), delete=True)
    save(tmp_path, path_of(3), pixels(303))
    assert folder.would_train_on(pixels(303))
    save(tmp_path, path_of(3, "back"), pixels(3))
    folder.scan()
    save(tmp_path, path_of(3, "back"), pixels(306))
    assert folder.report().altered == {"one": 1}
    folder.relocate()
    assert folder.would_train_on(pixels(306)) and not folder.report().altered


def test_a_known_photo_that_is_renumbered_to_an_erased_name_stays_in(folder, tmp_path):
    folder.erase(path_of(3))
    (tmp_path / "data" / path_of(6)).replace(tmp_path / "data" / path_of(3))
    assert folder.would_train_on(pixels(6))
    folder.restart()
    assert folder.would_train_on(pixels(6))


def test_the_edge_keeps_no_path_of_an_erased_file(folder, tmp_path):
    save(tmp_path, path_of(99, "Ada Lovelace"), pixels(99))
    folder.roster()
    folder.erase(path_of(99, "Ada Lovelace"), delete=True)
    folder.scan()
    assert not [each for each in (tmp_path / "store").rglob("*.*") if b"Lovelace" in each.read_bytes()]


def test_a_roster_that_outlives_an_erasure_loses_the_erased_ids(folder, tmp_path):
    trained, guess = folder.roster().roster, key_of(path_of(3)).to_bytes(8, "little")
    folder.open(path_of(3))
    without = folder.roster(within=trained, keep=False)
    assert guess in (file := tmp_path / "store" / "rosters" / f"{trained}.bin").read_bytes()
    folder.erasing().wipe(requests.Wiping(lease="", erasures=("one",), keep=(), keep_rosters=True))
    assert guess not in file.read_bytes() and folder.roster(within=trained) == without


def test_blank_pictures_are_not_each_others_copies(folder, tmp_path):
    blanks = [save(tmp_path, path_of(n, "dark"), np.full((8, 8), 9, np.uint8)) for n in (0, 1)]
    trained = folder.roster().roster
    folder.erase(path_of(0, "dark"), delete=True)
    assert [each.exists() for each in blanks] == [False, True]
    assert (folder.roster().samples, folder.account(trained).free) == (31, ())


def test_an_erased_class_stays_out_when_its_folder_is_renamed(folder, tmp_path):
    folder.erase(forget=Forget(classes=(1,)))
    (tmp_path / "data" / "train" / "c1").rename(tmp_path / "data" / "train" / "cats")
    assert (folder.report().new_classes, folder.roster().samples) == ({}, 20)


def test_an_unreadable_file_is_set_aside_and_can_be_erased(folder, tmp_path):
    files = [tmp_path / "data" / path_of(number, "half") for number in (0, 1)]
    for file in files:
        file.write_bytes(png(pixels(50))[:60])
    report = folder.report()
    assert (report.set_aside, folder.roster().samples) == (2, 30) and "half.png" in report.set_aside_examples[
        0
    ]
    folder.erase(path_of(0, "half"), delete=True)
    assert [each.exists() for each in files] == [False, True]
    files[1].write_bytes(png(pixels(52)))
    assert folder.would_train_on(pixels(52))


@pytest.mark.parametrize(("gone", "away"), [(7, False), (8, True), (30, True)])
def test_an_edge_that_has_lost_over_a_quarter_is_away_until_that_is_accepted(folder, tmp_path, gone, away):
    folder.roster()
    for number in range(gone):  # One at a time, so that no single scan sees much of a loss.
        (tmp_path / "data" / path_of(number)).unlink()
        folder.scan()
    folder.restart()
    assert (f"lost {gone} of its 30" in folder.report().lost) == away
    folder.scan().accept_as_whole()
    folder.restart()
    assert not folder.report().lost


def test_an_unmounted_disk_is_a_loss_that_ends_when_it_is_back(folder, tmp_path):
    folder.erase(path_of(3))
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    assert "there is no data at" in folder.report().lost
    folder.restart()
    assert "there is no data at" in folder.report().lost
    (tmp_path / "elsewhere").rename(tmp_path / "data")
    assert (folder.report().lost, folder.roster().samples) == ("", 29)


def test_deleting_erased_files_is_no_loss(folder, tmp_path):
    folder.erase(forget=Forget(classes=(1,)))
    for split in ("train", "test"):
        shutil.rmtree(tmp_path / "data" / split / "c1")
        assert not folder.report().lost


SHUFFLED = np.random.RandomState(0).permutation(60).tolist()
IN_RUNS = sorted(SHUFFLED, key=lambda number: number % 3)


def export(root, numbers, altered=()):
    images = [edited(number) if number in altered else pixels(number) for number in numbers]
    arrays = {"x_train": images, "y_train": [n % 3 for n in numbers], "classes": ["c0", "c1", "c2"]}
    np.savez(root / "data.npz", **arrays, x_test=[*map(pixels, TESTS)], y_test=[n % 3 for n in TESTS])


@pytest.mark.parametrize(
    ("numbers", "change", "all_altered", "asks"),
    [
        (SHUFFLED, lambda rows: rows, False, False),
        (SHUFFLED, lambda rows: rows, True, False),
        (SHUFFLED, lambda rows: [*rows, 70, 71], True, False),
        (IN_RUNS, lambda rows: rows, False, False),
        (IN_RUNS, lambda rows: rows, True, True),
        (list(range(60)), lambda rows: [*rows[3:], 60, 61, 62], True, True),
        (SHUFFLED, lambda rows: rows[1:], False, True),
        (SHUFFLED, lambda rows: rows[::-1], True, True),
        (SHUFFLED, lambda rows: [70, *rows], True, True),
    ],
)
def test_an_erased_row_that_is_altered_stays_out_or_the_edge_asks(
    tmp_path, numbers, change, all_altered, asks
):
    export(tmp_path, numbers)
    edge, erased, rows = Edge(tmp_path, "data.npz"), numbers[7], change(numbers)
    edge.erase("7")
    export(tmp_path, rows, altered=rows if all_altered else [erased])
    edge.restart()
    if asks:
        with pytest.raises(InputError, match="may have shifted"):
            edge.roster()
        assert edge.account().unplaced == 1
        edge.relocate(str(rows.index(erased)))
    assert not edge.would_train_on(edited(erased))
    assert (edge.roster().samples, edge.account().in_source, edge.account().cached) == (len(rows) - 1, 1, 0)


@pytest.mark.parametrize("added", [[], [70, 71]])
def test_deleting_an_erased_row_bars_no_other(tmp_path, added):
    export(tmp_path, SHUFFLED)
    edge = Edge(tmp_path, "data.npz")
    edge.erase("7")
    export(tmp_path, SHUFFLED[:7] + SHUFFLED[8:] + added)
    assert (edge.roster().samples, edge.account().in_source) == (59 + len(added), 0)


def test_a_retrain_reads_the_present_form_of_the_other_rows(tmp_path):
    export(tmp_path, SHUFFLED)
    edge = Edge(tmp_path, "data.npz")
    trained = edge.roster().roster
    export(tmp_path, SHUFFLED, altered=SHUFFLED)
    edge.open("7")
    again = edge.roster(within=trained, take_altered=True)
    assert (again.samples, again.altered, again.excluded, again.deleted) == (59, 59, 1, 0)
    assert edge.account(trained, again.roster).free == (again.roster,)


def test_a_parquet_file_that_is_half_written_and_a_broken_row_are_set_aside(tmp_path):
    (tmp_path / "data").mkdir()
    for name, numbers in (("train-0", range(9)), ("test", TESTS)):
        images = [b"broken" if number == 4 else png(pixels(number)) for number in numbers]
        table = pa.table({"image": images, "label": [f"c{number % 3}" for number in numbers]})
        pq.write_table(table, tmp_path / "data" / f"{name}.parquet")
    (tmp_path / "data" / "train-1.parquet").write_bytes(b"PAR1")
    edge = Edge(tmp_path, "data")
    assert (edge.report().set_aside, edge.roster().samples) == (2, 8)
    edge.open("5")
    assert not edge.would_train_on(pixels(5)) and edge.would_train_on(pixels(6))


@pytest.mark.parametrize(
    "code",
    [
        "def data(split): return [(np.random.rand(1, 8, 8), n % 3) for n in range(9)]",
        "X = np.random.rand(9, 1, 8, 8)\ndef data(split): return list(zip(X, [0, 1, 2] * 3))",
        "X = np.eye(64).reshape(64, 1, 8, 8)\n"
        "def data(split): return [(X[n], n % 3) for n in np.random.permutation(64)]",
    ],
)
def test_a_factory_that_draws_differently_each_time_is_refused(tmp_path, code):
    (tmp_path / "random_data.py").write_text(f"import numpy as np\n{code}\n")
    with pytest.raises(InputError, match="other samples each time"):
        Edge(tmp_path, "random_data.py:data")
    (tmp_path / "seeded_data.py").write_text(f"import numpy as np\nnp.random.seed(0)\n{code}\n")
    assert Edge(tmp_path, "seeded_data.py:data").roster().samples


def test_a_name_that_has_passed_to_another_photo_excludes_both_and_deletes_neither(folder, tmp_path):
    folder.roster()
    renamed = (tmp_path / "data" / path_of(3)).rename(tmp_path / "data" / path_of(3, "renamed"))
    newcomer = save(tmp_path, path_of(3), pixels(300))
    folder.erase(path_of(3), delete=True)
    assert renamed.exists() and newcomer.exists() and folder.account().altered == 2
    assert not folder.would_train_on(pixels(3)) and not folder.would_train_on(pixels(300))


def test_a_photo_is_followed_through_a_conversion_a_training_and_a_move(folder, tmp_path):
    folder.roster()
    (tmp_path / "data" / path_of(3)).unlink()
    converted = save(tmp_path, path_of(3).replace("png", "bmp"), edited(3))
    second = folder.roster().roster
    converted.rename(tmp_path / "data" / "train" / "c1" / "moved.bmp")
    folder.erase(path_of(3))
    assert not folder.would_train_on(edited(3)) and not folder.account(second).free


def test_a_class_whose_folder_was_renamed_before_the_request_stays_out(folder, tmp_path):
    folder.roster()
    (tmp_path / "data" / "train" / "c1").rename(tmp_path / "data" / "train" / "c1-old")
    folder.erase(forget=Forget(classes=(1,)), delete=True)
    assert (folder.roster().samples, folder.account().altered) == (20, 10)


def test_an_empty_mount_point_is_a_loss_even_if_all_the_data_was_erased(folder, tmp_path):
    folder.roster()
    folder.erase(forget=Forget(classes=(0, 1, 2)))
    (tmp_path / "data").rename(tmp_path / "disk")
    (tmp_path / "data").mkdir()
    assert folder.report().lost


def test_a_file_that_the_edge_cannot_read_is_still_an_original(folder, tmp_path):
    folder.erase(path_of(3))
    (file := tmp_path / "data" / path_of(3)).rename(file.with_suffix(".heic"))
    assert folder.account().in_source == 1


def test_a_file_whose_line_has_left_the_list_is_still_an_original(tmp_path):
    lines = {}
    for number in (*range(30), *TESTS):
        save(tmp_path, f"{number}.png", pixels(number))
        lines[number] = f"{number}.png,c{number % 3},{'test' if number in TESTS else 'train'}"
    (listing := tmp_path / "data" / "list.csv").write_text("\n".join(["path,label,split", *lines.values()]))
    edge = Edge(tmp_path, "data/list.csv")
    edge.erase("3.png")
    del lines[3]
    listing.write_text("\n".join(["path,label,split", *lines.values()]))
    assert edge.account().in_source == 1
    edge.erasing().delete_originals(["one"], on_legal_hold=())
    assert not (tmp_path / "data" / "3.png").exists() and edge.account().in_source == 0


@pytest.mark.parametrize("erased_first", [False, True])
def test_a_twin_does_not_hide_that_an_erased_row_was_altered(tmp_path, erased_first):
    def export_with_twin(row):
        images, labels = [*map(pixels, SHUFFLED)], [number % 3 for number in SHUFFLED]
        twin, images[7] = images[7], row
        test = {"x_test": [twin, *map(pixels, TESTS)], "y_test": [labels[7], *(n % 3 for n in TESTS)]}
        np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, classes=["c0", "c1", "c2"], **test)

    export_with_twin(pixels(SHUFFLED[7]))
    edge = Edge(tmp_path, "data.npz")
    trained = edge.roster().roster
    if erased_first:
        edge.erase("7")
    export_with_twin(edited(SHUFFLED[7]))
    if not erased_first:
        edge.open("7")
        assert not edge.account(trained).free
    assert not edge.would_train_on(edited(SHUFFLED[7]))


def test_an_export_that_was_cut_short_does_not_let_an_erased_row_back_in(tmp_path):
    export(tmp_path, SHUFFLED)
    edge = Edge(tmp_path, "data.npz")
    edge.erase("57")
    export(tmp_path, SHUFFLED[:55])
    edge.scan()
    export(tmp_path, SHUFFLED, altered=SHUFFLED)
    assert not edge.would_train_on(edited(SHUFFLED[57])) and edge.account().in_source == 1


def test_no_roster_is_free_while_a_row_that_was_named_late_has_not_been_placed(tmp_path):
    export(tmp_path, SHUFFLED)
    edge, forget = Edge(tmp_path, "data.npz"), Forget.of_records(["0"])
    trained = edge.roster().roster
    export(tmp_path, SHUFFLED[1:])
    asked = requests.Locating(lease=NONCE, erasure="one", forget=forget, key=KEY, ids=("0",), waited=60)
    found = Locator(edge.scan()).locate(asked)
    order = requests.Excluding(erasure="one", forget=forget, key=KEY, ids=("0",), unplaced=found.unplaced)
    edge.erasing().exclude(order, None)
    assert (found.named, edge.account(trained).free) == ({0: ()}, ())
    edge.relocate()  # The operator says that the row has gone, and so the step that read it is still tainted.
    assert (edge.account(trained).free, edge.would_train_on(pixels(SHUFFLED[1]))) == ((), True)
