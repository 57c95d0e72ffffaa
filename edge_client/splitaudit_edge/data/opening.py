"""From what a user gives as `--data` to a source."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from splitaudit_common.config import BUILT_IN_DATA, DataConfig
from splitaudit_common.errors import InputError
from splitaudit_common.user_code import anchored, split_reference
from splitaudit_edge.data import builtin
from splitaudit_edge.data.arrays import read_npz
from splitaudit_edge.data.factories import read_factory
from splitaudit_edge.data.folders import is_stray, read_folders, split_folder
from splitaudit_edge.data.listings import read_listings
from splitaudit_edge.data.source import TEST_NAMES, TRAIN_NAMES, Source, hold_out, words_of


def _by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Files whose name or folder says train or test, as in train-00000.parquet or test/0.parquet."""

    def having(names: tuple[str, ...]) -> list[Path]:
        return [f for f in files if set(words_of(f.relative_to(root))) & set(names)]

    tests = [found for name in TEST_NAMES if (found := having((name,)))]
    if len(tests) > 1 and files[0].suffix == ".parquet":
        from splitaudit_edge.data.parquet import is_labelled

        tests = [found for found in tests if is_labelled(found)]
    test = tests[0] if tests else []
    return {"train": having(TRAIN_NAMES), "test": test}


def _read_files(suffix: str, splits: dict[str, list[Path]], deleted: Container[str]) -> Source:
    if suffix == ".parquet":
        from splitaudit_edge.data.parquet import read_parquet

        return read_parquet(splits["train"], splits.get("test", []))
    for files in splits.values():
        if len(files) > 1:
            raise InputError(f"{files[0]} and {files[1]} are for the same split. Give one of them as --data.")
    single = {split: files[0] for split, files in splits.items() if files}
    return read_npz(single) if suffix == ".npz" else read_listings(single, deleted)


def _read_path(path: Path, deleted: Container[str], may_be_empty: bool) -> Source:
    if path.is_file():
        if path.suffix.lower() not in (".parquet", ".npz", ".csv", ".tsv", ".txt"):
            raise InputError(f"{path} is no folder, and no Parquet, npz or CSV file")
        return _read_files(path.suffix.lower(), {"train": [path]}, deleted)
    for folder in (path, path / builtin.CIFAR_FOLDER):
        if (folder / "data_batch_1").exists():
            return builtin.read_cifar(folder)
    has_train_folder = split_folder(path, TRAIN_NAMES)
    for suffix, pattern in ((".parquet", "**/*.parquet"), (".npz", "*.npz"), (".csv", "*.csv")):
        files = sorted(f for f in path.glob(pattern) if not any(map(is_stray, f.relative_to(path).parts)))
        if has_train_folder:  # then a train_log.csv is no list of samples
            files = [file for file in files if suffix == ".parquet" or file.stem in TRAIN_NAMES + TEST_NAMES]
        splits = _by_split(path, files)
        if suffix == ".parquet" and not splits["train"]:
            splits["train"] = [file for file in files if file not in splits["test"]]
        if splits["train"]:
            return _read_files(suffix, splits, deleted)
    return read_folders(path, may_be_empty)


def _read(source: str, folder: Path, deleted: Container[str], may_be_empty: bool) -> Source:
    if source in BUILT_IN_DATA:
        return builtin.read_digits() if source == "digits" else builtin.read_cifar(builtin.download_cifar())
    path = folder / Path(source).expanduser()
    if path.exists():
        try:
            return _read_path(path, deleted, may_be_empty)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if split_reference(source)[0]:
        return read_factory(anchored(source, folder))
    raise InputError(f"there is no data at {path}")


def open_source(
    config: DataConfig,
    folder: Path,
    need_test: bool = True,
    deleted: Container[str] = (),
    may_be_empty: bool = False,
) -> Source:
    """The source, always with a test split. Relative paths start at `folder`.

    An erasure has deleted the files `deleted`, so a table may still list them.
    """
    source = _read(config.source, folder, deleted, may_be_empty)
    if not (len(source.train) or may_be_empty):
        raise InputError(f"{config.source} holds no training samples")
    need_test = need_test and not may_be_empty
    if source.test is None or not len(source.test):
        if config.holdout is None and need_test:
            raise InputError(f"{config.source} has no test split. Hold out a share of it: --holdout 0.2")
        train, test = hold_out(source.train, config.holdout or 0, config.holdout_seed)
        source = replace(source, train=train, test=test)
    elif config.holdout is not None:
        source = replace(
            source, warnings=(*source.warnings, "The data has a test split; --holdout is unused.")
        )
    source = replace(source, train=source.train.subset(slice(config.shard, None, config.shards)))
    if not (len(source.train) or may_be_empty) or (need_test and not source.test):
        raise InputError(f"{config.source} leaves no {'test' if len(source.train) else 'training'} samples")
    return source
