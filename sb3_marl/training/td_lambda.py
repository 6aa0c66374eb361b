from sb3_marl.training.off_policy import TdLambdaLearner

__all__ = ["TdLambdaLearner"]
