"""Write a Hugging Face model folder from a checkpoint, or from the mean of several."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchtitan.cli.arguments import Parser, number
from torchtitan.errors import JobError, UserError
from torchtitan.utils.log import log_to_console, logger
from torchtitan.utils.plugins import import_custom
from torchtitan.utils.remote import is_url, user_location


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("step_folder", help="such as outputs/checkpoint/step-100, or a URL")
    parser.add_argument("out", help="a new or empty local folder")
    parser.option("ema", action="store_true", help="use the checkpoint's EMA instead of its weights")
    parser.option(
        "average_with",
        nargs="+",
        action="extend",
        default=[],
        metavar="STEP",
        help="export the mean of step_folder and these checkpoints",
    )
    parser.option("dtype", choices=["float32", "bfloat16", "float16"], help="default: checkpoint.export_dtype")
    parser.option("shard_gb", type=number(float, 1e-9), default=4.0, help="the largest shard, in GB (default: 4)")
    parser.option("custom_import", default="", help="the module that registers the model, if it is your own")
    options = parser.parse_args(arguments)
    if is_url(options.out):
        raise UserError("An export cannot be written to a URL. Export to a local folder, and upload that.")
    log_to_console()
    import_custom(options.custom_import)

    # Imported late, so that a bad flag is reported before torch loads.
    from torchtitan.checkpoint.bucket_storage import find_attempt
    from torchtitan.checkpoint.verification import verify_step_folder
    from torchtitan.hf.exporting import export_checkpoint, roll_back_killed_exports

    step_folder = find_attempt(user_location(options.step_folder))
    others = [find_attempt(user_location(other)) for other in options.average_with]
    out = Path(options.out).resolve()
    is_new = not out.exists()
    try:
        if out.is_dir():
            roll_back_killed_exports(out)
        if not is_new and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"{options.out} is not empty, and nothing is overwritten. Name a new folder.")
        manifest = verify_step_folder(step_folder)
        for other in others:
            verify_step_folder(other)
        dtype = options.dtype or manifest.config["checkpoint"]["export_dtype"]
        out.mkdir(parents=True, exist_ok=True)
        shard_bytes = int(options.shard_gb * 1e9)
        names = export_checkpoint(step_folder, out, dtype, shard_bytes, ema=options.ema, average_with=others)
    except OSError as error:
        raise JobError(f"Could not write {options.out}: {error}") from None
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()  # succeeds only if nothing was written
    has_tokenizer = any(name.startswith("tokenizer") for name in names)
    note = "" if has_tokenizer else ", without a tokenizer: the run had none"
    logger.info(f"Wrote {options.out}{' from the EMA' if options.ema else ''} in {dtype}{note}")
    return 0
