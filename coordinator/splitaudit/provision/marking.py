"""`mark` writes a marked copy of a data set, for a model that is trained elsewhere."""

from pathlib import Path

from splitaudit.provision.options import Setup
from splitaudit.provision.resolving import ask_data_reader, first_look, preprocessing_for_any_model, resolve
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.description import MarkedCopy, Marking
from splitaudit_common.files import check_out


def mark(setup: Setup, key: Path | str, out: Path | str) -> MarkedCopy:
    """Marks the training samples of `setup.data`. The file `key` is made if it is missing.

    A mark belongs to a sample as the model gets it, so `verify` needs the same data and the same options.
    """
    key, out = Path(key).absolute(), Path(out).absolute()
    if not setup.data:
        raise InputError("give the data to mark as --data")
    if out.suffix.lower() != ".npz":
        raise InputError(f"the marked copy is an npz file, so name it {out.with_suffix('.npz').name}")
    if out.resolve() in (Path(setup.data).resolve(), key.resolve()):
        raise InputError(
            f"{out.name} would be overwritten, and `verify` needs it as it is. Choose another --out."
        )
    for file in (key, out):
        check_out(file.parent)
    outline = first_look(setup, setup.data, need_test=False)
    if "model" in setup.model_fields_set:
        preprocessing = resolve(setup, outline).config.preprocessing
    else:
        preprocessing = preprocessing_for_any_model(setup, outline)
    data = setup.data_config(setup.data).replacing(strict=True)
    return ask_data_reader(
        "marked_copy", Marking(data=data, preprocessing=preprocessing, key=key, out=out), MarkedCopy
    )
