# TRANSITIONAL
from torchtitan.metrics.sinks import TensorBoardSink as TensorBoardSink
from torchtitan.metrics.sinks import WandbSink as WandbSink
from torchtitan.metrics.sinks import import_wandb as import_wandb
