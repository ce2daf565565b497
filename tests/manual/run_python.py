"""Runs the manual's Python in one process: `python -m tests.manual.run_python`.

The working directory has a `data.file`. For each page, what it printed goes to `printed.json`.
"""

import contextlib
import doctest
import io
import json
import tempfile
from pathlib import Path

from tests.manual import pages

# The tutorial's Python needs the tutorial's commands, and a process without densedemo.
PAGES = [p for p in pages.PAGES if p != "docs/tutorial.md" and pages.blocks(p, "python", "pycon")]
API = "docs/api.md"
# These are one program: each may use the names of those before it. Other pages stand alone.
SERIES = ["docs/library.md", "docs/checkpoints.md", API]


def execute(page, block, names):
    """A traceback names the page, and the line in it."""
    code = block.content
    if block.info == "pycon":
        code = "".join(example.source for example in doctest.DocTestParser().get_examples(code))
    exec(compile("\n" * (block.map[0] + 1) + code, page, "exec"), names)


@contextlib.contextmanager
def in_a_new_folder():
    data = Path("data.file").resolve()
    with contextlib.chdir(tempfile.mkdtemp(dir=data.parent)):
        for name in ("data.file", "day_0.file"):  # the second is for examples with a glob
            Path(name).symlink_to(data)
        yield


def run_page(page, names):
    for block in pages.blocks(page, "python", "pycon"):
        if page == API:  # each docstring's example stands alone
            with in_a_new_folder():
                execute(page, block, dict(names))
        else:
            execute(page, block, names)


def main():
    alone = {page: {"__name__": "page"} for page in PAGES if page not in SERIES}
    shared = {"__name__": "series"}
    names, printed = alone | dict.fromkeys(SERIES, shared), {}
    for page in names:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_page(page, names[page])
        printed[page] = output.getvalue()
        import keras  # only now, so that the first page starts as a user's program does

        keras.config.set_dtype_policy("float32")  # the page may have chosen another
    train_the_model_function(names["docs/models.md"]["build"])
    Path("printed.json").write_text(json.dumps(printed))


def train_the_model_function(build):
    """Its page only defines it."""
    import densedemo

    data = densedemo.Reader("data.file")
    model = build(densedemo.ModelSpec(data.schema.slots, data.schema.nnz))
    assert model.output_shape == (None, 1)
    trainer, batch = densedemo.Trainer(model, densedemo.Optimizer(), "mse"), next(data.train())
    assert trainer.train_step(*batch) > trainer.train_step(*batch)


if __name__ == "__main__":
    main()
