"""Opens the files that `predict` is given: data files, or logs by the checkpoint's description."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from densedemo.data.convert.conversion import Options
from densedemo.data.datafile import DataFile, is_data_file, open_data_file
from densedemo.data.described.conversion import convert_like
from densedemo.data.description import Description
from densedemo.data.paths import expand
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import refuse_overwrite
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs.logs import Logs


@dataclass(frozen=True)
class ScoredFiles:
    """What the user has named."""

    patterns: Sequence[str]
    where: Sequence[str] = ()
    id_column: str | None = None
    encoding: str | None = None

    def open(
        self,
        comm: ProcessGroup,
        logs: Logs,
        description: Description | None,
        output: str,
        usual_id: str | None = None,
    ) -> list[DataFile]:
        """A collective. The files come in the order given, also if they are a set of shards."""

        def plan() -> list[str]:
            refuse_overwrite(output, paths := expand(self.patterns))
            if description and not any(map(is_data_file, paths)):
                options = Options(
                    paths,
                    "",
                    id_column=self.id_column or usual_id,
                    encoding=self.encoding,
                    where=self.where,
                )
                return [
                    logs.copy_of(
                        paths, (options, description), partial(_convert, options, description)
                    )
                ]
            if self.where or self.id_column:
                raise DenseDemoError(
                    "--where and --id_column are for logs, which a model of named features reads as they "
                    "are. For data files, give them to `densedemo convert`."
                )
            return paths

        paths = comm.collectively(plan)
        logs.make_copies()
        files = comm.collectively(lambda: _open(paths))
        if len({tuple(view) for view in comm.gather(lambda: [f.content_id for f in files])}) > 1:
            raise SharedError("the workers see different data. Give all of them the same files.")
        return files


def _convert(options: Options, description: Description, output: str) -> None:
    convert_like(replace(options, output=output), description)


def _open(paths: Sequence[str]) -> list[DataFile]:
    files = [open_data_file(path) for path in paths]
    for file in files:
        if bool(file.schema.id_column) != bool(files[0].schema.id_column):
            raise DenseDemoError(
                f"only one of {files[0].path} and {file.path} has an id column. Score them apart."
            )
    return files
