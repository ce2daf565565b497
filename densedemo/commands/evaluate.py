"""Measure a checkpoint on data: overall, by slices, against another one, and feature by feature."""

import argparse
from contextlib import ExitStack, nullcontext

from densedemo import console, limits
from densedemo.checkpoint.format.held import held
from densedemo.commands import predict
from densedemo.commands.export import add_checkpoint_arguments
from densedemo.data.converters.conversion import Options
from densedemo.errors import DenseDemoError, RequirementError
from densedemo.files import claimed
from densedemo.runtime import exits
from densedemo.runtime.launch import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under mpiexec or horovodrun the workers share the tables and the samples."
    add_checkpoint_arguments(parser)
    add = parser.add_argument
    predict.add_data_arguments(parser, "evaluate on")
    add(
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also write the report to this .json or .html file; give it twice for both",
    )
    add(
        "--slice_by",
        action="append",
        default=[],
        metavar="COL",
        help="also give the metrics for each value of this column, or for a number's deciles; values:COL "
        "and quantiles:COL choose between those, and unseen:FEATURE parts the samples whose key has no row",
    )
    add(
        "--max_slices",
        type=console.up_to(limits.SLICES),
        default=100,
        metavar="N",
        help="of a column's values, give the N most frequent a slice each, and all others one",
    )
    add(
        "--against",
        action=console.Once,
        metavar="CHECKPOINT",
        help="a baseline; each metric then comes with its difference from that, and a confidence interval",
    )
    add(
        "--against_model",
        metavar="MODULE:FUNCTION",
        help="the baseline's --model (default: --model)",
    )
    add(
        "--require",
        action="append",
        default=[],
        metavar="TEST",
        help=f'exit with status {RequirementError.exit_status} unless this holds, such as "auc>=-0.002". It '
        "bounds the difference under --against, and else the metric; auc.low and auc.high are the ends of "
        "the interval, and auc.value is always the metric",
    )
    add(
        "--importance",
        action="store_true",
        help="shuffle each feature in turn, and give what that costs",
    )
    add(
        "--group",
        metavar="COL",
        help='the logs\' column of users, or "" for none (default: as in training)',
    )
    add(
        "--weight",
        metavar="COL",
        help='the logs\' column of sample weights, or "" for none (default: as in training)',
    )
    add(
        "--eval_fraction",
        type=console.fraction,
        default=0.0,
        help="take only this last part of each file, as a runner's flag of this name does",
    )
    predict.add_worker_arguments(parser)


def run(args: argparse.Namespace) -> None:
    several = Launch.detect().size > 1
    with exits.ending_the_job() if several else nullcontext(), ExitStack() as stack:
        if args.against_model and not args.against:
            raise DenseDemoError("--against_model is for --against. Leave it out.")
        context = predict.start_workers(args, "evaluating")
        # These import TensorFlow, which is set up by now.
        from densedemo.serving.evaluation import EvaluationFiles, ModelSource, evaluate
        from densedemo.training.analysis.report import check_output
        from densedemo.training.analysis.requirements import Requirement
        from densedemo.training.analysis.slices import SliceBy

        comm, outputs = context.comm, list(dict.fromkeys(args.output))
        requirements = [Requirement.parse(text, args.against is not None) for text in args.require]
        slice_by = list(map(SliceBy.parse, args.slice_by))
        comm.on_first(
            lambda: [(check_output(path), stack.enter_context(claimed(path))) for path in outputs]
        )
        candidate, baseline = (
            ModelSource(stack.enter_context(held(args.checkpoint, comm)), args.model),
            None,
        )
        if args.against is not None:
            baseline = ModelSource(
                stack.enter_context(held(args.against, comm)), args.against_model or args.model
            )
        options = Options(
            args.data_filename,
            skip_bad_rows=args.skip_bad_rows,
            encoding=args.encoding,
            where=args.where,
            column_names=args.column_names,
        )
        files = EvaluationFiles(
            options, args.group, args.weight, args.eval_fraction, args.batch_size
        )
        report = evaluate(
            context.engine,
            candidate,
            baseline,
            files,
            slice_by,
            args.max_slices,
            args.importance,
            requirements,
        )
        is_met = report.require(*args.require)
        for path in outputs:
            report.write(path)
        if context.is_first:
            against = f" against {baseline.checkpoint.path}" if baseline else ""
            console.info(f"Evaluated {candidate.checkpoint.path}{against} on {report['data']}")
            print(report, flush=True)
            for path in outputs:
                console.info(f"Wrote {path}")
        if not is_met:
            unmet = dict.fromkeys(
                each["requirement"] for each in report["requirements"] if not each["met"]
            )
            raise RequirementError(
                f"{candidate.checkpoint.path} does not meet {' and '.join(unmet)}."
            )
