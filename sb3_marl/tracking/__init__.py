"""Output formats for SB3's ``Logger`` that send the logs to Weights & Biases or to MLflow."""

from sb3_marl.tracking.mlflow_format import MLflowOutputFormat
from sb3_marl.tracking.wandb_format import WandbOutputFormat

__all__ = ["MLflowOutputFormat", "WandbOutputFormat"]
