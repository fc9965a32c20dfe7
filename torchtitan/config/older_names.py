"""Names that earlier versions of upstream torchtitan used."""

from torchtitan.config.schema import KEYS

RENAMED = {
    name.replace("parallelism.", "experimental."): name
    for name in KEYS
    if name.startswith(("parallelism.pipeline_parallel_", "parallelism.context_parallel_"))
}
