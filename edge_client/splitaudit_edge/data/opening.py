"""Opens whatever a user gives as `--data` as a source."""

from dataclasses import dataclass, replace
from pathlib import Path

from splitaudit_common.config import BUILT_IN_DATA, DataConfig
from splitaudit_common.errors import InputError, listing
from splitaudit_common.tables import heading
from splitaudit_common.user_code import anchored, split_reference
from splitaudit_edge.data import builtin
from splitaudit_edge.data.arrays import read_npz
from splitaudit_edge.data.cells import Wanted
from splitaudit_edge.data.columns import Column
from splitaudit_edge.data.downloads import CIFAR_FOLDER, downloads_in, is_mnist, read_cifar, read_mnist
from splitaudit_edge.data.folders import read_folders, split_folder
from splitaudit_edge.data.listings import read_listings
from splitaudit_edge.data.metadata import read_with_metadata, require_one_configuration
from splitaudit_edge.data.rows import has_labels, lists_files, read_rows
from splitaudit_edge.data.source import (
    TEST_NAMES,
    TRAIN_NAMES,
    Source,
    Split,
    hold_out,
    stamps_of_rows,
    unused,
    words_of,
)
from splitaudit_edge.data.walking import files_below, is_stray


def _tables_below(folder: Path) -> list[Path]:
    files = map(Path, files_below(str(folder), [], fault=lambda _: None))
    return sorted(
        file for file in files if file.suffix.lower() in (".parquet", ".npz", ".csv", ".tsv", ".jsonl")
    )


@dataclass(frozen=True)
class _Opener:
    """Chooses the reader for a source, and hands it the options."""

    wanted: Wanted
    lenient: bool
    may_be_empty: bool
    holding_out: bool

    @property
    def labels_in(self) -> str:
        return self.wanted.labels

    def _by_split(self, root: Path, files: list[Path]) -> dict[str, list[Path]]:
        """Sorts files by the split in their name or folder, as in train-00000.parquet or test/0.parquet."""

        def having(names: tuple[str, ...]) -> list[Path]:
            return [file for file in files if set(words_of(file.relative_to(root))) & set(names)]

        tests = [group for name in TEST_NAMES if (group := having((name,)))]
        if len(tests) > 1 and files[0].suffix == ".parquet":
            from splitaudit_edge.data.parquet import is_labelled

            tests = [group for group in tests if is_labelled(group, self.labels_in)]
        elif len(tests) > 1 and files[0].suffix != ".npz" and not lists_files(tests[0][0], self.wanted):
            tests = [group for group in tests if has_labels(group[0], self.wanted, any_at_all=True)]
        return {"train": having(TRAIN_NAMES), "test": tests[0] if tests else []}

    def _parquet(self, train: list[Path], test: list[Path]) -> Source:
        from splitaudit_edge.data.parquet import read_parquet, without_unfinished

        if not self.lenient:
            return read_parquet(train, test, self.wanted)
        train, unfinished_train = without_unfinished(train)
        test, unfinished_test = without_unfinished(test)
        source = read_parquet(train, test, self.wanted)
        return replace(source, set_aside=(*unfinished_train, *unfinished_test))

    def _files(self, suffix: str, splits: dict[str, list[Path]]) -> Source:
        if suffix == ".parquet":
            return self._parquet(splits["train"], splits.get("test", []))
        for files in splits.values():
            if len(files) > 1:
                raise InputError(
                    f"{files[0]} and {files[1]} are for the same split. Give one of them as --data."
                )
        single = {split: files[0] for split, files in splits.items() if files}
        if suffix == ".npz":
            return read_npz(single)
        if not lists_files(single["train"], self.wanted):
            return read_rows(single, self.wanted, self.holding_out)
        return read_listings(single, self.lenient, self.labels_in, self.holding_out)

    def _tables(self, folder: Path, has_train_folder: bool) -> Source | None:
        for suffix, pattern in (
            (".parquet", "**/*.parquet"),
            (".npz", "*.npz"),
            (".csv", "*.csv"),
            (".tsv", "*.tsv"),
            (".jsonl", "*.jsonl"),
        ):
            files = sorted(
                file
                for file in folder.glob(pattern)
                if not any(map(is_stray, file.relative_to(folder).parts))
            )
            # Beside a train folder, a file such as train_log.csv is no list of samples.
            if has_train_folder:
                files = [
                    file
                    for file in files
                    if suffix == ".parquet"
                    or (suffix in (".npz", ".csv") and file.stem in TRAIN_NAMES + TEST_NAMES)
                ]
            splits = self._by_split(folder, files)
            if suffix == ".parquet" and not splits["train"]:
                splits["train"] = [file for file in files if file not in splits["test"]]
            # A log such as train_history.tsv may lie beside class folders.
            if suffix in (".tsv", ".jsonl") and not any(
                has_labels(file, self.wanted) for file in splits["train"]
            ):
                continue
            if splits["train"]:
                source = self._files(suffix, splits)
                # Any other table may hold a person's rows too. One that lists files holds no sample itself.
                others = files if source.is_a_listing else _tables_below(folder)
                names = [
                    str(file.relative_to(folder))
                    for file in others
                    if file not in splits["train"] + splits["test"]
                ]
                return _warned(source, *unused(names, "other files are the training and test splits"))
        return None

    def _path(self, path: Path) -> Source:
        if path.is_file():
            if is_mnist(path):
                return read_mnist(path)
            if path.suffix.lower() not in (".parquet", ".npz", ".csv", ".tsv", ".txt", ".jsonl"):
                raise InputError(f"{path} is no folder, and no Parquet, npz, CSV or JSON Lines file")
            return self._files(path.suffix.lower(), {"train": [path]})
        cifar = [folder for folder in (path, path / CIFAR_FOLDER) if (folder / "data_batch_1").exists()]
        if cifar:
            others = [download for download in downloads_in(path) if download != cifar[0]]
            return _warned(read_cifar(cifar[0]), *unused(others, "CIFAR-10 is there too"))
        require_one_configuration(path)
        has_train_folder = split_folder(path, TRAIN_NAMES) is not None
        if source := self._tables(path, has_train_folder) or read_with_metadata(
            path, self.lenient, self.labels_in
        ):
            return source
        readers = {} if has_train_folder else downloads_in(path, self.labels_in)
        if len(readers) > 1:
            raise InputError(
                f"{path} holds several data sets. Give one as --data: {listing([*map(str, readers)])}"
            )
        if readers:
            return next(iter(readers.values()))()
        return read_folders(path, self.may_be_empty, self.lenient)

    def open(self, source: str, folder: Path) -> Source:
        if source in BUILT_IN_DATA:
            return builtin.read_digits() if source == "digits" else read_cifar(builtin.download_cifar())
        path = folder / Path(source).expanduser()
        if path.exists():
            try:
                return self._path(path)
            except OSError as error:
                raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
        if split_reference(source)[0]:
            from splitaudit_edge.data.factories import read_factory  # This imports torch, which is slow.

            return read_factory(anchored(source, folder), self.labels_in)
        raise InputError(
            f"there is no data at {path}{', which is a broken link or a loop' if path.is_symlink() else ''}"
        )


def _warned(source: Source, *warnings: str) -> Source:
    return replace(source, warnings=(*source.warnings, *warnings))


def _subjects_of(split: Split, config: DataConfig) -> Column | None:
    if config.subject_pattern and split.paths is None:
        raise InputError(
            f"{config.source} has rows and no paths. Name a column of subjects in place of a pattern."
        )
    if config.subject_pattern:
        return Column.in_paths(config.subject_pattern, split.paths or ())
    if config.subject_column and len(split) and heading(config.subject_column) not in split.columns:
        others = listing(sorted(split.columns)) or "none"
        raise InputError(
            f"a split of {config.source} has no column of subjects called {config.subject_column}. "
            f"Besides its samples and labels it has: {others}."
        )
    return (
        split.columns.get(heading(config.subject_column), Column.of(())).as_people()
        if config.subject_column
        else None
    )


def _completed(split: Split, fingerprint: str, config: DataConfig) -> Split:
    """Gives a split its subjects and, if its reader has made none, its stamps."""
    stamps = (
        split.stamps if len(split.stamps) else stamps_of_rows(fingerprint, int(split.rows.max(initial=0)) + 1)
    )
    return replace(split, stamps=stamps, subjects=_subjects_of(split, config))


def is_factory(config: DataConfig, folder: Path) -> bool:
    """Returns whether the data comes from the user's code, so that no file tells when it has changed."""
    is_a_path = (folder / Path(config.source).expanduser()).exists()
    return not is_a_path and bool(split_reference(config.source)[0])


def open_source(
    config: DataConfig,
    folder: Path,
    need_test: bool = True,
    lenient: bool = False,
    may_be_empty: bool = False,
) -> Source:
    """Returns the source, always with a test split. Relative paths start at `folder`.

    The files of a site in use are changing all the time. So a `lenient` reader puts up with a table that
    lists a missing file, a class that only the test split has, and a last Parquet file that is half written.
    """
    wanted = Wanted(config.label_column, config.input_columns, config.subject_column)
    opener = _Opener(wanted, lenient, may_be_empty, config.holdout is not None)
    source = opener.open(config.source, folder)
    source = replace(
        source,
        train=_completed(source.train, f"train {source.fingerprint}", config),
        test=source.test and _completed(source.test, f"test {source.fingerprint}", config),
    )
    if not (len(source.train) or may_be_empty):
        raise InputError(f"{config.source} holds no training samples")
    need_test = need_test and not may_be_empty
    if source.test is None or not len(source.test):
        if config.holdout is None and need_test:
            said = f"{config.source} has no test split. Hold out a share of it: --holdout 0.2"
            raise InputError(". ".join([said, *source.warnings]))
        train, test = hold_out(source.train, config.holdout or 0, config.holdout_seed)
        source = replace(source, train=train, test=test)
    elif config.holdout is not None:
        source = _warned(source, "The data has a test split; --holdout is unused.")
    source = replace(source, train=source.train.subset(slice(config.shard, None, config.shards)))
    if not (len(source.train) or may_be_empty) or (need_test and not source.test):
        raise InputError(f"{config.source} leaves no {'test' if len(source.train) else 'training'} samples")
    return source
