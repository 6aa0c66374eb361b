"""What makes SB3's ``EvalCallback`` and ``evaluate_policy`` score several agents rightly, also in zero-sum games."""
